//! The pieces of a stream add up to the decoded text.

use serde_json::json;
use tensor_models::Tokenizer;

use crate::folders::{Random, byte_level, read, sentencepiece, word_piece};

fn pieces(text: &Tokenizer, ids: &[u32]) -> Vec<String> {
    let mut piece_of = text.stream();
    ids.iter().map(|id| piece_of(*id).unwrap()).collect()
}

#[test]
fn a_stray_byte_does_not_end_the_answer() {
    let text = read(&json!({ "tokenizer.json": sentencepiece() })).unwrap();
    // "A", a line break, two of a character's three bytes, " b" and ":".
    let ids = [257, 12, 228, 130, 254, 256];
    assert_eq!(pieces(&text, &ids), ["A", "", "", "", "\u{fffd}\u{fffd}\u{fffd} b", ":"]);
    assert_eq!(text.decode(&ids).unwrap(), "A\u{fffd}\u{fffd}\u{fffd} b:");
}

#[test]
fn the_pieces_of_any_ids_add_up_to_their_text() {
    let insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output";
    let mut random = Random(2);
    for tokenizer in [byte_level(), sentencepiece(), word_piece()] {
        for cleans_up in [false, true] {
            let config = json!({ "clean_up_tokenization_spaces": cleans_up, insists: true });
            let text =
                read(&json!({ "tokenizer.json": tokenizer, "tokenizer_config.json": config }));
            let text = text.unwrap();
            let mut common = text.encode_plain("a  b . ' n ' t ' s 日é<s>\n</s>").unwrap();
            common.push(9999);
            // Nothing is held back after a plain word.
            let end = text.encode_plain("abbb").unwrap();
            for _ in 0..300 {
                let mut ids: Vec<_> =
                    (0..random.below(20)).map(|_| *random.pick(&common)).collect();
                ids.extend(&end);
                assert_eq!(pieces(&text, &ids).concat(), text.decode(&ids).unwrap(), "{ids:?}");
            }
        }
    }
}
