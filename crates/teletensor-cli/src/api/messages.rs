//! The chat of a request: its messages, its tools and its template's variables.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};
use teletensor::models::{Chat, LanguageModel, Message, Tool, ToolCall};

use super::error::{ApiError, Result};
use super::fields::Fields;

/// Read from the body's text, since a template prints a tool's keys in their order, which a
/// [`Value`] loses.
#[derive(Deserialize)]
struct OrderedTools {
    tools: Vec<Tool>,
}

pub fn chat(request: &mut Fields, body: &[u8], model: &LanguageModel) -> Result<Chat> {
    if !model.tokenizer().has_chat_template() {
        return Err(request.invalid("model", "it has no chat template; use /v1/completions"));
    }
    let messages = request.objects("messages")?.into_iter().map(message);
    let mut chat = Chat::new(messages.collect::<Result<Vec<_>>>()?);
    if chat.messages.is_empty() {
        return Err(request.invalid("messages", "give a list of one or more"));
    }
    let tools = request.objects("tools")?;
    let uses_tools = match request.value("tool_choice") {
        Some(choice) if choice == "none" => false,
        Some(choice) if choice != "auto" => {
            let problem = "a call cannot be forced; give \"auto\" or \"none\"";
            return Err(ApiError::unsupported("tool_choice", problem));
        }
        _ => !tools.is_empty(),
    };
    tools.into_iter().try_for_each(check_tool)?;
    if uses_tools {
        if !model.takes_tools() {
            let problem = "the model's chat template takes none in Qwen's or Llama 3's format";
            return Err(ApiError::unsupported("tools", problem));
        }
        let ordered = serde_json::from_slice::<OrderedTools>(body);
        chat.tools = ordered.map_err(|cause| request.invalid("tools", cause))?.tools;
    }
    let variables: Option<Map<_, _>> = request.take("chat_template_kwargs")?;
    for (name, value) in variables.unwrap_or_default() {
        let set = chat.set_variable(&name, &value.to_string());
        set.map_err(|cause| request.invalid("chat_template_kwargs", cause))?;
    }
    Ok(chat)
}

fn check_tool(mut tool: Fields) -> Result<()> {
    tool.only("type", &[json!("function")])?;
    let mut function = tool.object("function")?.ok_or_else(|| tool.missing("function"))?;
    function.require::<String>("name")?;
    function.object("parameters")?;
    // Nothing holds the model to the schema.
    function.only("strict", &[json!(false)])
}

fn message(mut fields: Fields) -> Result<Message> {
    let role: String = fields.require("role")?;
    let role = match &*role {
        "developer" => "system",
        "system" | "user" | "assistant" | "tool" => &role,
        _ => return Err(fields.invalid("role", "give system, developer, user, assistant or tool")),
    };
    let content = match fields.value("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => text_of_parts(parts, &fields.path("content"))?,
        Some(_) => return Err(fields.invalid("content", "give a string, or a list of text parts")),
        None if role == "assistant" => String::new(),
        None => return Err(fields.missing("content")),
    };
    let mut message = Message::new(role, content);
    message.name = fields.take("name")?;
    message.tool_call_id = fields.take("tool_call_id")?;
    let reasoning = fields.take("reasoning_content")?;
    message.reasoning = reasoning.or(fields.take("reasoning")?).unwrap_or_default();
    let calls = fields.objects("tool_calls")?.into_iter().map(tool_call);
    message.tool_calls = calls.collect::<Result<_>>()?;
    // Clients send an answer back as they have kept it.
    fields.ignore(&["annotations", "cache_control", "parsed", "refusal"]);
    fields.finish()?;
    Ok(message)
}

fn text_of_parts(parts: Vec<Value>, path: &str) -> Result<String> {
    let text = |(index, part)| {
        let mut part = Fields::of(part, &format!("{path}[{index}]"))?;
        part.only("type", &[json!("text")])?;
        part.require("text")
    };
    Ok(parts.into_iter().enumerate().map(text).collect::<Result<Vec<String>>>()?.join("\n"))
}

fn tool_call(mut call: Fields) -> Result<ToolCall> {
    call.only("type", &[json!("function")])?;
    let mut function = call.object("function")?.ok_or_else(|| call.missing("function"))?;
    let arguments: String = function.require("arguments")?;
    if !arguments.trim().is_empty()
        && let Err(cause) = serde_json::from_str::<IgnoredAny>(&arguments)
    {
        return Err(function.invalid("arguments", format_args!("it is not JSON: {cause}")));
    }
    let id = call.take("id")?.unwrap_or_default();
    Ok(ToolCall { id, name: function.require("name")?, arguments })
}
