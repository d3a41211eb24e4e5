//! JSON Lines, and JSON arrays, of documents or conversations.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Deserializer, Value};

use super::{Line, Record};
use crate::tokenizer::Conversation;

/// Read from the file's text, since a template may write keys in their order, which a [`Value`] loses.
#[derive(Deserialize)]
struct Chat {
    messages: Conversation,
}

/// `text` without what lies between records: the signs of an array, and the byte-order marks of
/// files that were joined.
fn next_record(text: &str) -> &str {
    text.trim_start_matches(|c: char| c.is_whitespace() || "[,]\u{feff}".contains(c))
}

pub fn starts_with_record(text: &str) -> bool {
    let mut values = Deserializer::from_str(next_record(text)).into_iter::<Value>();
    let Some(Ok(Value::Object(first))) = values.next() else { return false };
    // Records with other keys are then refused, and not learnt with their braces.
    first.contains_key("text")
        || first.contains_key("messages")
        || matches!(values.next(), Some(Ok(Value::Object(_))))
}

pub fn read(text: &str) -> Result<Vec<(Line, Record)>> {
    let mut records = Vec::new();
    let mut line = Line(1);
    let mut rest = text;
    loop {
        let start = next_record(rest);
        line.pass(&rest[..rest.len() - start.len()]);
        // A record may take several lines, as `jq` writes it.
        let mut values = Deserializer::from_str(start).into_iter();
        let Some(value) = values.next() else { return Ok(records) };
        let value = value.map_err(|error| syntax_error(&error, line))?;
        let (raw, after) = start.split_at(values.byte_offset());
        records.extend(record(&value, raw).context(line)?.map(|record| (line, record)));
        line.pass(raw);
        rest = after;
    }
}

/// It names the line on which the record starts, since a missing end is noticed only on a later one.
fn syntax_error(error: &serde_json::Error, line: Line) -> anyhow::Error {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    anyhow!("{line} is not JSON ({cause}); correct it, or give --format text for a plain text")
}

/// `raw` is `value` as it is written.
fn record(value: &Value, raw: &str) -> Result<Option<Record>> {
    const SHAPES: &str = r#"write each record as {"text": "…"} or {"messages": […]}"#;
    let Some(fields) = value.as_object() else { bail!("it is no object; {SHAPES}") };
    if let Some(messages) = fields.get("messages").filter(|messages| !messages.is_null()) {
        // These would change what the template writes.
        for key in ["tools", "documents", "chat_template_kwargs"] {
            let is_blank =
                |value: &Value| ["null", "[]", "{}", "\"\""].contains(&&*value.to_string());
            ensure!(
                fields.get(key).is_none_or(is_blank),
                "{key:?} is not supported; leave it out, or give the rendered conversation as \"text\""
            );
        }
        check_messages(messages)?;
        return Ok(Some(Record::Conversation(serde_json::from_str::<Chat>(raw)?.messages)));
    }
    match fields.get("text") {
        Some(Value::String(text)) => Ok(Record::document(text)),
        Some(Value::Null) => Ok(None),
        Some(_) => bail!("its \"text\" is no string; {SHAPES}"),
        None => {
            let keys = Vec::from_iter(fields.keys().take(8));
            bail!("it has the keys {keys:?}, and no \"text\" or \"messages\"; {SHAPES}")
        }
    }
}

fn check_messages(messages: &Value) -> Result<()> {
    const SHAPE: &str = r#"write each message as {"role": "user", "content": "…"}"#;
    let messages = match messages {
        Value::Array(messages) if !messages.is_empty() => messages,
        _ => bail!("its \"messages\" is no list of messages; {SHAPE}"),
    };
    for (index, message) in messages.iter().enumerate() {
        // A template would write a missing field as nothing, and a list with its brackets.
        let only_calls = message["content"].is_null() && message["tool_calls"].is_array();
        for key in ["role", "content"] {
            ensure!(
                message[key].is_string() || (key == "content" && only_calls),
                "its message {} has no string under {key:?}; {SHAPE}",
                index + 1
            );
        }
    }
    Ok(())
}
