//! The formats in which models write tool calls.

use serde::de::{Deserialize, IgnoredAny};
use serde_json::Deserializer;

use crate::tokenizer::ToolCall;

pub const CALL_START: &str = "<tool_call>";
pub const CALL_END: &str = "</tool_call>";
pub const PYTHON_TAG: &str = "<|python_tag|>";

/// How a model writes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    /// JSON between [`CALL_START`] and [`CALL_END`], anywhere in the answer.
    Qwen,
    /// JSON as the whole answer, or after [`PYTHON_TAG`].
    Llama3,
}

impl ToolFormat {
    /// The format that a chat template teaches its model, if it takes tools in one of these.
    pub fn of_template(source: &str) -> Option<Self> {
        let has = |text: &str| source.contains(text);
        // The last two start calls that are not JSON, between the same tags as Qwen's.
        if !has("tools") || has("<function=") || has("<arg_key>") {
            None
        } else if has(CALL_START) {
            Some(Self::Qwen)
        } else {
            [PYTHON_TAG, "ipython", "<|start_header_id|>"]
                .into_iter()
                .any(has)
                .then_some(Self::Llama3)
        }
    }

    /// What starts a call in the middle of a text.
    pub fn marker(self) -> &'static str {
        match self {
            Self::Qwen => CALL_START,
            Self::Llama3 => PYTHON_TAG,
        }
    }
}

/// Why a text is not a list of calls.
#[derive(Debug, PartialEq, Eq)]
pub enum NoCalls {
    /// More text may make it one.
    Incomplete,
    Malformed,
}

/// The calls that `text` consists of: one or more JSON objects, which `;` may part.
/// Unless a tag has said that they are calls, an object with only a name is none.
pub fn parse_calls(text: &str, is_tagged: bool) -> Result<Vec<ToolCall>, NoCalls> {
    let mut rest = text;
    let mut calls = Vec::new();
    while calls.is_empty() || !rest.is_empty() {
        let (IgnoredAny, object) = take_value(&mut rest)?;
        calls.push(parse_call(object, is_tagged).ok_or(NoCalls::Malformed)?);
        rest = rest.trim_start_matches(|it: char| it == ';' || it.is_whitespace());
    }
    Ok(calls)
}

/// Takes a JSON value from the start of `rest`, and gives it with its text.
fn take_value<'a, T: Deserialize<'a>>(rest: &mut &'a str) -> Result<(T, &'a str), NoCalls> {
    let mut values = Deserializer::from_str(rest).into_iter();
    let value = values.next().ok_or(NoCalls::Incomplete)?;
    let value =
        value.map_err(|e| if e.is_eof() { NoCalls::Incomplete } else { NoCalls::Malformed })?;
    let text;
    (text, *rest) = rest.split_at(values.byte_offset());
    Ok((value, text.trim()))
}

/// The call that a valid JSON value is, if it is one. The arguments stay as the model wrote them.
fn parse_call(object: &str, is_tagged: bool) -> Option<ToolCall> {
    let mut rest = object.strip_prefix('{')?;
    let mut name = None;
    let mut arguments = None;
    let mut has_other_keys = false;
    while let Ok((key, _)) = take_value::<String>(&mut rest) {
        rest = rest.trim_start().strip_prefix(':')?;
        let (IgnoredAny, value) = take_value(&mut rest).ok()?;
        match &*key {
            "name" => name = Some(serde_json::from_str(value).ok()?),
            // Some models write the object as a string.
            "arguments" | "parameters" => {
                arguments = Some(serde_json::from_str(value).unwrap_or_else(|_| value.to_owned()));
            }
            _ => has_other_keys = true,
        }
        rest = rest.trim_start().trim_start_matches(',');
    }
    let arguments =
        arguments.or_else(|| (is_tagged && !has_other_keys).then(|| "{}".to_owned()))?;
    let is_object =
        arguments.starts_with('{') && serde_json::from_str::<IgnoredAny>(&arguments).is_ok();
    let id = format!("call_{:016x}", tensor_platform::random_seed());
    is_object.then_some(ToolCall { id, name: name?, arguments })
}
