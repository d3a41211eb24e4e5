//! A chat template gives the text that it gives in transformers.

use serde_json::{Value, json};

use crate::folders::{Folders, read, with_template};
use crate::reference::{ENVIRONMENT, Question, assert_same};

const ONE_TURN: &str = r#"[{"role": "user", "content": "Name a river."}]"#;
const WITH_SYSTEM: &str = r#"[
    {"role": "system", "content": "Be <brief> & \"kind\"."},
    {"role": "user", "content": " Grüße!\nWhat's 2 + 2? "},
    {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\n4"},
    {"role": "user", "content": "And in 日本語?"}
]"#;
const WITH_TOOLS: &str = r#"[
    {"role": "user", "content": "Is it warm?"},
    {"role": "assistant", "content": "", "name": null, "reasoning": "Ask.", "tool_calls": [
        {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments":
            {"where": "<Köln's>", "days": 2, "at": [1.0, 1e-7, null], "exact": true, "by": {}}}}
    ]},
    {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "21"},
    {"role": "assistant", "content": "Yes."}
]"#;
const WITH_PARTS: &str = r#"[
    {"role": "user", "content": [{"type": "text", "text": "Hello"}, {"type": "image"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "Hi"}]}
]"#;

#[test]
fn each_template_of_trl_gives_the_text_of_transformers() {
    let folders = Folders::new();
    let mut questions = Vec::new();
    for entry in ENVIRONMENT.join("data/trl/chat_templates").read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|it| it == "jinja") {
            let chats = vec![
                (ONE_TURN, true),
                (WITH_SYSTEM, true),
                (WITH_TOOLS, false),
                (WITH_PARTS, false),
            ];
            let folder = folders.add(&with_template(&tensor_core::text::read(&path, 1).unwrap()));
            let label = path.display().to_string();
            questions.push(Question { label, folder, chats, ..Question::default() });
        }
    }
    let answers = assert_same(&questions);
    let rendered =
        [0, 1, 2, 3].map(|chat| answers.iter().filter(|it| it.chats[chat].is_some()).count());
    // Or else both sides might fail on all, and agree.
    assert_eq!((questions.len(), rendered), (202, [202, 196, 176, 135]));
}

#[test]
fn jinja2s_semantics_hold() {
    let folders = Folders::new();
    let lines = include_str!("semantics.jinja").lines();
    let lines: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with("{# ")).collect();
    let question = |line: &&str| Question {
        label: line.to_string(),
        folder: folders.add(&with_template(&format!(">{}", line.replace('⏎', "\n")))),
        chats: vec![(WITH_TOOLS, true)],
        ..Question::default()
    };
    let answers = assert_same(&lines.iter().map(question).collect::<Vec<_>>());
    for (line, answer) in lines.iter().zip(answers) {
        assert_eq!(answer.chats[0].is_none(), line.starts_with("FAILS"), "{line}");
    }
}

#[test]
fn the_template_is_found_where_transformers_finds_it() {
    let list = json!([{ "name": "rag", "template": "r" }, { "name": "default", "template": "d" }]);
    let cases = [
        (json!("a\r\nb\rc\r\n"), json!({}), Some("a\nb\nc")),
        (list, json!({}), Some("d")),
        (json!({ "default": "d", "tool_use": "t" }), json!({}), Some("d")),
        (json!({ "tool_use": "t" }), json!({}), None),
        (json!("c"), json!({ "chat_template.jinja": "f" }), Some("f")),
        (json!("c"), json!({ "additional_chat_templates/default.jinja": "a" }), Some("a")),
        // That file is a processor's.
        (Value::Null, json!({ "chat_template.json": { "chat_template": "p" } }), None),
    ];
    let folders = Folders::new();
    let question = |(setting, files, _): &(Value, Value, _)| {
        let mut files = files.clone();
        files["tokenizer_config.json"] = json!({ "chat_template": setting });
        let label = files.to_string();
        files["tokenizer.json"] = crate::folders::byte_level();
        Question {
            label,
            folder: folders.add(&files),
            chats: vec![(ONE_TURN, true)],
            ..Question::default()
        }
    };
    let answers = assert_same(&cases.iter().map(question).collect::<Vec<_>>());
    for ((.., want), answer) in cases.iter().zip(answers) {
        assert_eq!(answer.chats[0].as_ref().map(|chat| chat.text.as_str()), *want);
    }
}

#[test]
fn a_generation_block_gives_its_text() {
    let template = "{% for m in messages %}{% if m.role == 'assistant' %}\
        {%- generation -%} {{ m.content }}{{ eos_token }}{% endgeneration %}\
        {% else %}Q: {{ m.content }}\n{% endif %}{% endfor %}";
    let text = read(&with_template(template)).unwrap();
    let chat = r#"[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]"#;
    assert_eq!(text.render(&serde_json::from_str(chat).unwrap(), false).unwrap(), "Q: a\nb</s>");
}

#[test]
fn a_long_conversation_is_within_the_limits() {
    let template = "{% set ns = namespace(text='') %}{% for m in messages %}\
        {% for later in messages[loop.index:] if later.role == 'system' %}{% endfor %}\
        {% set ns.text = ns.text + '<' + m.role + '>' + m.content + '\n' %}{% endfor %}{{ ns.text }}";
    let messages = json!(vec![json!({ "role": "user", "content": "x".repeat(1000) }); 600]);
    let text = read(&with_template(template)).unwrap();
    let rendered = text.render(&serde_json::from_value(messages).unwrap(), false).unwrap();
    assert_eq!(rendered, format!("<user>{}\n", "x".repeat(1000)).repeat(600));
}
