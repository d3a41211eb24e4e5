//! Shows an answer as it comes.

use std::borrow::Cow;
use std::io::{IsTerminal, Write};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use teletensor::models::{Chunk, CompletionOptions, FinishReason, LanguageModel, Message, Prompt};
use tensor_platform::printable;
use tensor_program::log;

use super::interrupt::Interrupt;
use crate::loader::{Loader, Models, State};
use crate::output::Output;

/// The models, once they are loaded. It says what it waits for.
pub fn wait_for_models(loader: &mut Loader, interrupt: &Interrupt) -> Result<Arc<Models>> {
    let mut has_told = false;
    loop {
        let state = loader.borrow_and_update().clone();
        match state {
            State::Ready(models) => return Ok(models),
            State::Ended(cause) => bail!(cause),
            State::Down(cause) if !has_told => {
                tell_outage(&cause);
                has_told = true;
            }
            State::Down(_) | State::Loading => {}
        }
        interrupt.wait(loader.changed())?.context("loading the model has failed")?;
    }
}

fn tell_outage(cause: &str) {
    log(format_args!("{}; trying to reconnect", printable(cause)));
}

pub fn language_model(models: &Models) -> Result<&LanguageModel> {
    models.language.as_ref().context("no language model is loaded")
}

/// Prints the answer to `prompt`, and its reasoning on standard error. Gives as much of it as came
/// before any Ctrl+C.
pub fn show(
    model: &LanguageModel,
    prompt: &Prompt,
    options: &CompletionOptions,
    loader: &mut Loader,
    interrupt: &Interrupt,
    out: &mut Output,
) -> Result<Message> {
    let mut completion = model.complete(prompt, options)?;
    let mut message = Message::assistant("");
    let mut tokens = 0;
    let end = loop {
        let next = async {
            loop {
                tokio::select! {
                    biased;
                    chunk = completion.next() => return chunk,
                    Ok(()) = loader.changed() => if let State::Down(cause) = &*loader.borrow() {
                        tell_outage(cause);
                    },
                }
            }
        };
        let chunk = match interrupt.wait(next) {
            Ok(Some(Ok(chunk))) => chunk,
            Ok(Some(Err(error))) => break Err(error),
            Ok(None) | Err(_) => break Ok(None),
        };
        print(&chunk, &message, out)?;
        message.append(&chunk);
        tokens += 1;
        if chunk.finish.is_some() {
            break Ok(chunk.finish);
        }
    };
    if end.is_ok() || tokens > 0 {
        writeln!(out)?;
    }
    if end? == Some(FinishReason::Length) && tokens < options.max_tokens {
        log(format_args!(
            "The answer has reached the end of the context, {} tokens.",
            model.context()
        ));
    }
    Ok(message)
}

/// Prints `chunk`, which follows `before`.
fn print(chunk: &Chunk, before: &Message, out: &mut Output) -> Result<()> {
    let mut reasoning = without_controls(&chunk.reasoning);
    let has_reasoned = !(before.reasoning.is_empty() && chunk.reasoning.is_empty());
    if has_reasoned && before.content.is_empty() && !chunk.text.is_empty() {
        reasoning += "\n\n";
    }
    let _ = write!(std::io::stderr(), "{reasoning}");
    // A program that reads the answer gets it as it is.
    let is_terminal = std::io::stdout().is_terminal();
    let text = if is_terminal { without_controls(&chunk.text) } else { Cow::from(&chunk.text) };
    out.write_all(text.as_bytes())?;
    Ok(out.flush()?)
}

/// `text` with each character that would drive a terminal spelled out.
fn without_controls(text: &str) -> Cow<'_, str> {
    let is_control = |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t');
    if !text.contains(is_control) {
        return text.into();
    }
    let spell = |letter: char| match letter {
        '\r' => String::new(),
        _ if is_control(letter) => letter.escape_default().to_string(),
        _ => letter.into(),
    };
    String::from_iter(text.chars().map(spell)).into()
}
