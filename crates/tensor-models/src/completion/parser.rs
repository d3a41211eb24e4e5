//! Parts an assistant's answer, as it comes, into reasoning, text and tool calls.

use super::stop::certain_length;
use super::tools::{CALL_END, CALL_START, NoCalls, PYTHON_TAG, ToolFormat, parse_calls};
use crate::tokenizer::ToolCall;

pub const THINK_START: &str = "<think>";
pub const THINK_END: &str = "</think>";

/// What a piece of an answer adds to it.
#[derive(Debug, Default)]
pub struct Parts {
    pub reasoning: String,
    pub text: String,
    pub tool_calls: Vec<ToolCall>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// Before the first word, which may open the reasoning.
    Start,
    /// At the start of the reasoning, whose leading space is dropped.
    BeforeReasoning,
    Reasoning,
    /// After reasoning or a call, whose trailing space is dropped.
    BeforeText,
    Text,
    /// In a call of Qwen's. What is held starts with its tag, and has no end of it before this place.
    Tagged {
        searched: usize,
    },
    /// In what may be a call of Llama's, which lasts to the end of the answer.
    Json,
}

/// Its result does not depend on how the answer is cut into pieces.
#[derive(Clone, Debug)]
pub struct Parser {
    tools: Option<ToolFormat>,
    state: State,
    held: String,
}

impl Parser {
    /// One for the answer to `prompt`, which may have opened the reasoning itself.
    pub fn new(prompt: &str, tools: Option<ToolFormat>) -> Self {
        let is_open = prompt.trim_end().ends_with(THINK_START);
        let state = if is_open { State::BeforeReasoning } else { State::Start };
        Self { tools, state, held: String::new() }
    }

    /// The tags that it looks for. It has to see them even where they are special tokens.
    pub fn markers(&self) -> Vec<&'static str> {
        let calls: &[_] = match self.tools {
            Some(ToolFormat::Qwen) => &[CALL_START, CALL_END],
            Some(ToolFormat::Llama3) => &[PYTHON_TAG],
            None => &[],
        };
        [&[THINK_START, THINK_END], calls].concat()
    }

    /// What `piece` makes certain. After the last, nothing is held back.
    pub fn push(&mut self, piece: &str, is_last: bool) -> Parts {
        self.held += piece;
        let mut parts = Parts::default();
        // A held object is parsed again only when it may have ended.
        if self.state == State::Json && !is_last && !piece.contains('}') {
            return parts;
        }
        while let Some(next) = self.advance(&mut parts, is_last) {
            self.state = next;
        }
        parts
    }

    /// Moves what is certain to `parts`. Gives the next state, unless more text is needed.
    fn advance(&mut self, parts: &mut Parts, is_last: bool) -> Option<State> {
        let words = self.held.trim_start();
        let space = self.held.len() - words.len();
        match self.state {
            State::Start if words.starts_with(THINK_START) => {
                self.held.drain(..space + THINK_START.len());
                Some(State::BeforeReasoning)
            }
            State::Start if THINK_START.starts_with(words) && !is_last => None,
            State::Start => Some(self.first_state_of_text()),
            State::BeforeReasoning | State::BeforeText if words.is_empty() => None,
            State::BeforeReasoning => {
                self.held.drain(..space);
                Some(State::Reasoning)
            }
            State::BeforeText => {
                self.held.drain(..space);
                Some(self.first_state_of_text())
            }
            State::Reasoning => {
                self.pass_until(THINK_END, &mut parts.reasoning, is_last)?;
                self.held.drain(..self.held.find(THINK_END)? + THINK_END.len());
                Some(State::BeforeText)
            }
            State::Text => {
                let Some(format) = self.tools else {
                    parts.text.extend(self.held.drain(..));
                    return None;
                };
                self.pass_until(format.marker(), &mut parts.text, is_last)?;
                Some(match format {
                    ToolFormat::Qwen => State::Tagged { searched: 0 },
                    ToolFormat::Llama3 => State::Json,
                })
            }
            State::Tagged { searched } => self.tagged_call(searched, parts, is_last),
            State::Json => self.json_calls(parts, is_last),
        }
    }

    fn first_state_of_text(&self) -> State {
        let is_json = self.held.trim_start().starts_with('{');
        if is_json && self.tools == Some(ToolFormat::Llama3) { State::Json } else { State::Text }
    }

    /// Moves to `out` what comes before `marker` and the space before that. None if it is not there yet.
    fn pass_until(&mut self, marker: &str, out: &mut String, is_last: bool) -> Option<()> {
        let found = self.held.find(marker);
        let end = match found {
            None if is_last => self.held.len(),
            _ => {
                let end = found.unwrap_or_else(|| certain_length(&self.held, &[marker]));
                self.held[..end].trim_end().len()
            }
        };
        out.extend(self.held.drain(..end));
        found.map(|_| ())
    }

    fn tagged_call(&mut self, searched: usize, parts: &mut Parts, is_last: bool) -> Option<State> {
        let start = self.held.find(CALL_START)? + CALL_START.len();
        let found = self.held[searched..].find(CALL_END).map(|at| searched + at);
        let found = found.filter(|at| *at >= start);
        if found.is_none() && !is_last {
            self.state = State::Tagged { searched: certain_length(&self.held, &[CALL_END]) };
            return None;
        }
        let end = found.map_or(self.held.len(), |at| at + CALL_END.len());
        match parse_calls(&self.held[start..found.unwrap_or(end)], true) {
            Ok(calls) => {
                parts.tool_calls.extend(calls);
                self.held.drain(..end);
                Some(State::BeforeText)
            }
            // The tag is inside one of the call's strings.
            Err(NoCalls::Incomplete) if found.is_some() => Some(State::Tagged { searched: end }),
            Err(_) => {
                parts.text.extend(self.held.drain(..end));
                Some(State::Text)
            }
        }
    }

    fn json_calls(&mut self, parts: &mut Parts, is_last: bool) -> Option<State> {
        let words = self.held.trim_start();
        let after_tag = words.strip_prefix(PYTHON_TAG);
        match parse_calls(after_tag.unwrap_or(words), after_tag.is_some()) {
            Ok(_) | Err(NoCalls::Incomplete) if !is_last => None,
            Ok(calls) => {
                parts.tool_calls.extend(calls);
                self.held.clear();
                None
            }
            Err(_) => {
                if after_tag.is_some() {
                    self.held = self.held.replacen(PYTHON_TAG, "", 1);
                }
                Some(State::Text)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the reasoning, the text and the calls, with `answer` cut into pieces of each length.
    fn check(
        prompt: &str,
        tools: Option<ToolFormat>,
        answer: &str,
        expected: (&str, &str, &[&str]),
    ) {
        let letters = Vec::from_iter(answer.chars());
        for length in 1..=letters.len() {
            let mut parser = Parser::new(prompt, tools);
            let pieces = letters.chunks(length).map(|piece| (String::from_iter(piece), false));
            let mut all = Parts::default();
            for (piece, is_last) in pieces.chain([(String::new(), true)]) {
                let parts = parser.push(&piece, is_last);
                all.reasoning += &parts.reasoning;
                all.text += &parts.text;
                all.tool_calls.extend(parts.tool_calls);
            }
            let calls = all.tool_calls.iter().map(|it| format!("{} {}", it.name, it.arguments));
            let calls = Vec::from_iter(calls);
            let calls = Vec::from_iter(calls.iter().map(String::as_str));
            assert_eq!((&*all.reasoning, &*all.text, &*calls), expected, "in pieces of {length}");
        }
    }

    #[test]
    fn text_without_tags_stays_as_it_is() {
        for tools in [None, Some(ToolFormat::Qwen), Some(ToolFormat::Llama3)] {
            for text in
                [" \n<thing> é <think>\n", "<thin", "a <tool_", "  ", "{\"a\": 1} b", "{\"name"]
            {
                check("", tools, text, ("", text, &[]));
            }
        }
        let call = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
        check("", None, call, ("", call, &[]));
    }

    #[test]
    fn reasoning_is_parted_from_the_text() {
        check("", None, "<think>\nhm, </thin é\n</think>\n\nYes. ", ("hm, </thin é", "Yes. ", &[]));
        check("", None, "<think>\n\n</think>\n\nYes", ("", "Yes", &[]));
        check("A:<think>\n", None, "hm</think>Yes", ("hm", "Yes", &[]));
        check("", None, "<think>cut sho", ("cut sho", "", &[]));
    }

    #[test]
    fn qwen_calls_keep_their_arguments_as_they_were_written() {
        let answer = "<think>hm</think>\nOn it.\n<tool_call>\n\
            {\"name\": \"a\", \"arguments\": {\"z\": 1.50,\"tag\": \"</tool_call>é\"}}\n</tool_call>\n\
            <tool_call>{\"arguments\": \"{\\\"x\\\": 2}\", \"name\": \"b\"}</tool_call>\n\
            <tool_call>{\"name\": \"c\"}";
        let calls = [r#"a {"z": 1.50,"tag": "</tool_call>é"}"#, r#"b {"x": 2}"#, "c {}"];
        check("", Some(ToolFormat::Qwen), answer, ("hm", "On it.", &calls));
    }

    #[test]
    fn a_call_that_is_malformed_or_cut_short_is_text() {
        for answer in [
            "a <tool_call>{name}</tool_call> b",
            r#"<tool_call>{"name": "f", "arguments": 1}</tool_call>"#,
            r#"<tool_call>{"name": "f", "arguments": {"#,
            "<tool_call></tool_call>",
        ] {
            check("", Some(ToolFormat::Qwen), answer, ("", answer, &[]));
        }
    }

    #[test]
    fn llama_calls_are_the_whole_answer_or_follow_the_tag() {
        let llama = Some(ToolFormat::Llama3);
        let call = r#"{"type": "function", "name": "f", "parameters": {"x": [1, {}]}}"#;
        let parsed = r#"f {"x": [1, {}]}"#;
        check("", llama, &format!("\n{call}"), ("", "", &[parsed]));
        check("", llama, &format!("So:<|python_tag|>{call}; {call}\n"), ("", "So:", &[parsed; 2]));
        check("", llama, "<|python_tag|>print({})", ("", "print({})", &[]));
        for person in [r#"{"name": "Ada", "age": 36}"#, r#"{"name": "Ada"}"#] {
            check("", llama, person, ("", person, &[]));
        }
    }
}
