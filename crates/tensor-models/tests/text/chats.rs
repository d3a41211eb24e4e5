//! Chats that a program builds, through their template.

use serde_json::json;
use tensor_models::{Chat, Message, ToolCall};

use crate::folders::{added, byte_level, read, with_template};

#[test]
fn a_chat_with_tools_takes_the_template_for_them() {
    let templates = json!([
        { "name": "default", "template": "plain {{ tools }}" },
        { "name": "tool_use", "template": "{{ tools | tojson }} {{ messages[-1] | tojson }}" },
    ]);
    let config = json!({ "chat_template": templates });
    let text = read(&json!({ "tokenizer.json": byte_level(), "tokenizer_config.json": config }));
    let text = text.unwrap();
    let call = ToolCall { id: "7".into(), name: "f".into(), arguments: "{}".into() };
    let mut chat = Chat::new([Message::tool(&call, "done")]);
    assert_eq!(text.render_chat(&chat).unwrap(), "plain None");
    chat.tools.push(r#"{"z": 1, "a": 2}"#.parse().unwrap());
    assert_eq!(
        text.render_chat(&chat).unwrap(),
        r#"[{"z": 1, "a": 2}] {"role": "tool", "content": "done", "tool_call_id": "7"}"#
    );
}

#[test]
fn a_huge_text_is_tokenized_only_until_it_is_known_to_be_too_long() {
    let text = read(&with_template("")).unwrap();
    let huge = "é".repeat(1 << 20);
    assert!((101..10_000).contains(&text.encode_up_to(&huge, false, 100).unwrap().len()));

    // Few tokens may stand for many bytes, and such a text is not cut.
    let word = "w".repeat(100);
    let mut tokenizer = byte_level();
    tokenizer["added_tokens"].as_array_mut().unwrap().push(added(264, &word, false));
    let text = read(&json!({ "tokenizer.json": tokenizer })).unwrap();
    assert_eq!(text.encode_up_to(&word.repeat(100), false, 100).unwrap(), [264; 100]);
}
