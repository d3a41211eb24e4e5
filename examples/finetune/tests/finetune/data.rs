//! The formats of the file of training data.

use crate::tiny;
use crate::workdir::Workdir;

/// The tiny tokenizers start a text with `<s>`.
const DOCUMENTS: &str = "<s>Le café, \"tôt\".\nIl ferme.</s><s>La rivière; froide.</s>";
const JSON_LINES: &str = r#"{"id": 1, "text": "Le caf\u00e9, \"t\u00f4t\".\nIl ferme."}
{"text": "La rivière; froide."}
"#;
const CSV: &str = "id,text\n1,\"Le café, \"\"tôt\"\".\nIl ferme.\"\n2,La rivière; froide.\n";

/// Each text is one sequence, so this is the loss on all of its tokens.
fn loss(name: &'static str, content: impl AsRef<[u8]>, flags: &str) -> f32 {
    let flags = format!("--device cpu --steps 1 --batch 1 {flags}");
    Workdir::with_file(name, content).losses("qwen2", "out", &flags)[0]
}

#[test]
fn records_are_learnt_as_documents_that_end_with_eos() {
    let want = loss("text", DOCUMENTS, "");
    let first = "\"Le café, \"\"tôt\"\".\nIl ferme.\"";
    let array = format!("[\n{}]", JSON_LINES.replacen('\n', ",\n", 1));
    let files = [
        ("a.jsonl", JSON_LINES.to_owned()),
        ("a.JSONL", format!("\u{feff}{}", JSON_LINES.replace('\n', "\r\n\r\n\u{feff}"))),
        ("a.jsonl", format!("{{\"text\": null}}\n{{\"text\": \" \"}}\n{}", JSON_LINES.trim())),
        ("a.jsonl", JSON_LINES.replace("froide.", "froide.</s>").replace('{', "{\n  ")),
        ("a.jsonl.txt", JSON_LINES.to_owned()),
        ("a.json", array),
        ("a.csv", CSV.to_owned()),
        ("piped", CSV.to_owned()),
        ("a.csv", format!("\u{feff}Export,\n\n{CSV},\nid,text\n3,\n").replace('\n', "\r\n")),
        ("a.csv", format!("sep=;\n Text ;id\n{first};1\n\"La rivière; froide.\";2;\n")),
        ("a.csv", format!("text\n{first}\nLa rivière; froide.")),
        ("a.csv", format!("```csv\nid, text\n1,{first}\n2, La rivière; froide.\n```")),
        ("a.tsv", format!("text\tid\n{first}\t1\nLa rivière; froide.\t2\n")),
    ];
    for (name, content) in files {
        assert_eq!(loss(name, &content, ""), want, "{name}: {content}");
    }
}

#[test]
fn messages_are_learnt_in_the_models_template() {
    let chats = r#"{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]}
{"messages": [{"role": "user", "content": "Bye"}], "tools": []}"#;
    let rendered = "<s>20 USER: Hi</s>\n20 ASSISTANT: Yes?</s>\n<s>20 USER: Bye</s>\n";
    assert_eq!(loss("chat.jsonl", chats, ""), loss("text", rendered, ""));
}

#[test]
fn a_plain_text_stays_one_however_it_starts_and_any_file_can_be_read_as_one() {
    for text in ["Text, then, is what we learn from.\n", "{\"a\": 1} is an object in JSON.\n"] {
        assert_eq!(loss("a.txt", text, ""), loss("a.csv", text, "--format text"));
    }
    assert_ne!(loss("a.jsonl", JSON_LINES, "--format text"), loss("a.jsonl", JSON_LINES, ""));
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    let chat = |messages: &str| format!("{{\"messages\": {messages}}}");
    let after_json = [
        ("{\"text\": \"a\"\n{\"text\": \"b\"}".to_owned(), "line 4 is not JSON"),
        ("{'text': 'a'}".into(), "line 4 is not JSON"),
        ("\"a\"".into(), "line 4: it is no object"),
        ("{\"body\": \"a\"}".into(), "line 4: it has the keys [\"body\"]"),
        ("{\"text\": [\"a\"]}".into(), "line 4: its \"text\" is no string"),
        (chat("[]"), "line 4: its \"messages\" is no list"),
        (chat(r#"[{"from": "human"}]"#), "line 4: its message 1 has no string under \"role\""),
        (chat(r#"[{"role": "user"}]"#), "line 4: its message 1 has no string under \"content\""),
        (chat(r#"[{"role": "x", "content": ""}]"#), "unknown role"),
        (chat(r#"[], "tools": [{}]"#), "line 4: \"tools\" is not supported"),
    ];
    let after_csv = [
        ("3,one, two", "line 6: the header has 2 cells, and this row has 3"),
        ("three", "line 6: the header has 2 cells, and this row has 1"),
        ("3,\"open", "line 6: a quote is not closed"),
        ("3,\"open\n4,\"closed\"\n", "line 6: a quote is not closed"),
    ];
    let whole = [
        ("a.txt", "{\"prompt\": \"a\"}\n{\"prompt\": \"b\"}\n", "line 1: it has the keys"),
        ("a.csv", "id,body\n1,a\n", "no column `text`, and starts with \"id,body\""),
        ("a.csv", "id,kind,body\n1,text,a\n2,image,b\n", "no column `text`"),
        ("a.csv", "id, text\n1, \"a\"\n", "line 2: a space comes before a quote"),
        ("a.csv", "text,Text\na,b\n", "2 columns `text`"),
        ("a.csv", "id,text\n", "has no record with any text"),
        ("a.json", "[{\"text\": \"a\"},\n2]", "line 2: it is no object"),
        ("a.json", "[\n{\"text\": \"a\"},\n{text}]", "line 3 is not JSON"),
    ];
    let files = (after_json.into_iter())
        .map(|(row, cause)| ("a.jsonl", format!("{JSON_LINES}\n{row}"), cause))
        .chain(after_csv.map(|(row, cause)| ("a.csv", format!("{CSV}\n{row}"), cause)))
        .chain(whole.map(|(name, content, cause)| (name, content.into(), cause)));
    for (name, content, cause) in files {
        let line = Workdir::with_file(name, content).refusal(&tiny("qwen2"), "out", "--device cpu");
        assert!(line.contains(name) && line.contains(cause), "{cause}: {line}");
        assert!(cause != "unknown role" || line.contains("a.jsonl: line 4: "), "{line}");
    }
}
