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

#[test]
fn the_bytes_of_tokens_add_up_to_their_text_even_inside_a_character() {
    for tokenizer in [byte_level(), sentencepiece()] {
        let text = read(&json!({ "tokenizer.json": tokenizer })).unwrap();
        let ids = text.encode_plain(" a\n日\u{7f}\u{ad} b</s>").unwrap();
        let bytes = Vec::from_iter(ids.iter().flat_map(|id| text.token_bytes(*id)));
        assert_eq!(String::from_utf8(bytes).unwrap().trim_start(), "a\n日\u{7f}\u{ad} b</s>");
    }
}

#[test]
fn an_endless_run_of_stray_bytes_is_not_held_back_for_ever() {
    let text = read(&json!({ "tokenizer.json": byte_level() })).unwrap();
    let stray = text.encode_plain("é").unwrap()[1];
    assert_eq!(pieces(&text, &[stray; 512]).concat(), "\u{fffd}".repeat(512));
}
