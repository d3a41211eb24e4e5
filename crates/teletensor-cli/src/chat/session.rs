//! A chat in a terminal.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use teletensor::models::{Chat, CompletionOptions, LanguageModel, Message, Prompt, Refusal};
use tensor_platform::{home, printable};
use tensor_program::log;

use super::interrupt::{Interrupt, Interrupted};
use super::{Arguments, answer};
use crate::loader::{Loader, State};
use crate::output::Output;

const HISTORY_LINES: usize = 1000;
/// Old turns go when they leave an answer fewer tokens than this, or than a quarter of the context.
const ANSWER_ROOM: usize = 1024;
const HELP: &str = "\
/clear          forget the turns so far
/system [TEXT]  show the system prompt, or set it; \"\" takes it away
/exit           leave, as Ctrl+D does
Ctrl+C stops an answer. A line that ends with \\ goes on in the next.";

struct Session<'a> {
    arguments: &'a Arguments,
    options: &'a CompletionOptions,
    loader: Loader,
    interrupt: Interrupt,
    chat: Chat,
}

pub fn run(
    arguments: &Arguments,
    options: &CompletionOptions,
    loader: Loader,
    out: &mut Output,
) -> Result<()> {
    // With the answers going to a file, the editor still needs the terminal.
    let is_redirected = !std::io::stdout().is_terminal();
    let config = Config::builder()
        .behavior(if is_redirected { Behavior::PreferTerm } else { Behavior::Stdio })
        .max_history_size(HISTORY_LINES)?
        .history_ignore_space(true);
    let mut editor = DefaultEditor::with_config(config.build()).context("cannot edit lines")?;
    let mut history = load_history(&mut editor);
    let chat = arguments.empty_chat()?;
    let mut session = Session { arguments, options, loader, interrupt: Interrupt::catch()?, chat };
    log("Type /help for the commands. Ctrl+C stops an answer, and Ctrl+D leaves.");
    loop {
        let entry = match read_entry(&mut editor) {
            Ok(entry) if entry.trim().is_empty() => continue,
            Ok(entry) => entry,
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error).context("cannot read the terminal"),
        };
        session.interrupt.clear();
        editor.add_history_entry(&entry)?;
        if let Some(Err(error)) = history.as_ref().map(|path| editor.append_history(path)) {
            log(format_args!("The history is not kept: {error}"));
            history = None;
        }
        let (first, rest) = entry.split_once(char::is_whitespace).unwrap_or((&entry, ""));
        // A path, or a comment of pasted code, is no command.
        let is_word = |name: &&str| !name.is_empty() && name.chars().all(char::is_alphabetic);
        match first.strip_prefix('/').filter(is_word) {
            Some("exit" | "quit" | "bye") => return Ok(()),
            Some("clear") => session.clear(),
            Some("system") => session.system(rest.trim()),
            Some("help") => log(HELP),
            Some(other) => log(format_args!("There is no command /{other}. These are:\n{HELP}")),
            None => match session.ask(&entry, out) {
                Ok(()) => {}
                Err(error) if out.is_closed() => return Err(error),
                Err(error) if error.is::<Interrupted>() => log(""),
                Err(error) => log(format_args!("error: {}", printable(&format!("{error:#}")))),
            },
        }
    }
}

/// Gives the history's file, which the editor makes readable by its owner alone.
fn load_history(editor: &mut DefaultEditor) -> Option<PathBuf> {
    let path = home::file("chat-history").ok()?;
    // What cannot be written is reported with the first entry.
    let _ = std::fs::create_dir_all(path.parent()?);
    let _ = editor.load_history(&path);
    Some(path)
}

/// One line, or several that are pasted or joined with `\`.
fn read_entry(editor: &mut DefaultEditor) -> Result<String, ReadlineError> {
    let mut entry = editor.readline(">>> ")?;
    while entry.ends_with('\\') {
        entry.pop();
        entry = format!("{entry}\n{}", editor.readline("... ")?);
    }
    Ok(entry)
}

/// Where the turns start, after any system prompt.
fn first_turn(chat: &Chat) -> usize {
    usize::from(chat.messages.first().is_some_and(|first| first.role == "system"))
}

impl Session<'_> {
    fn clear(&mut self) {
        self.chat.messages.truncate(first_turn(&self.chat));
        log("The turns so far are forgotten.");
    }

    fn system(&mut self, text: &str) {
        let old = ..first_turn(&self.chat);
        if !text.is_empty() {
            self.chat.messages.splice(old, (text != "\"\"").then(|| Message::system(text)));
        }
        match &self.chat.messages[..first_turn(&self.chat)] {
            [system] => log(format_args!("The system prompt is: {}", printable(&system.content))),
            _ => log("There is no system prompt."),
        }
    }

    /// Shows the answer to `question`. After a failure, the chat is as it was.
    fn ask(&mut self, question: &str, out: &mut Output) -> Result<()> {
        loop {
            let models = answer::wait_for_models(&mut self.loader, &self.interrupt)?;
            let model = answer::language_model(&models)?;
            let mut chat = self.chat.clone();
            chat.messages.push(Message::user(question));
            let prompt = self.fit(model, &mut chat)?;
            match answer::show(model, &prompt, self.options, &mut self.loader, &self.interrupt, out)
            {
                Ok(answer) => {
                    // Some templates refuse an empty turn, and Ctrl+C may have left one.
                    if !answer.content.is_empty() && !self.arguments.is_raw(model) {
                        chat.messages.push(answer);
                        self.chat = chat;
                    }
                    return Ok(());
                }
                Err(error) if model.failure().is_none() => return Err(error),
                Err(_) => log("The session is lost, so the answer starts again."),
            }
            let lost = Arc::downgrade(&models);
            drop(models);
            let has_noticed = |state: &State| match state {
                State::Ready(models) => !std::ptr::eq(&**models, lost.as_ptr()),
                _ => true,
            };
            self.interrupt.wait(self.loader.wait_for(has_noticed))??;
        }
    }

    /// The prompt of `chat`, without as many of its oldest turns as leave an answer no room.
    fn fit(&self, model: &LanguageModel, chat: &mut Chat) -> Result<Prompt> {
        let context = model.context();
        let room = ANSWER_ROOM.min(context / 4).min(self.options.max_tokens);
        let first = first_turn(chat);
        let mut dropped = 0;
        loop {
            let prompt = self.arguments.prompt(model, chat);
            // Dropping a turn loses the prefix cache, so enough go at once for several more to fit.
            let most = if dropped == 0 { context - room } else { context / 2 };
            let is_too_long = match &prompt {
                Ok(prompt) => prompt.ids().len() > most,
                Err(refusal) => matches!(refusal, Refusal::TooLong { .. }),
            };
            if is_too_long && chat.messages.len() > first + 2 {
                chat.messages.drain(first..first + 2);
                dropped += 1;
                continue;
            }
            if dropped > 0 && prompt.is_ok() {
                let turns =
                    if dropped == 1 { "turn is".into() } else { format!("{dropped} turns are") };
                log(format_args!(
                    "The context of {context} tokens is full, so the oldest {turns} dropped."
                ));
            }
            return Ok(prompt?);
        }
    }
}
