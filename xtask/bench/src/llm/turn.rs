//! The first token of a chat's tenth turn: after its earlier turns, and on a model that has not
//! seen them.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use teletensor::models::{LanguageModel, Request, Token};

use super::{Comparison, generate, greedy, load, median_of_runs, prompt_of, server};
use crate::rows::{OURS, RECOMPUTED};

/// The tokens that the first nine turns have at least.
const HISTORY: usize = 1500;
const CACHE_TOKENS: usize = 4096;
const ANSWER_TOKENS: usize = 8;
/// The tenth turn of each run. They differ from their first word.
const QUESTIONS: [&str; 4] = [
    "Which of these days had the most rain, and how much was it?",
    "How many days do the notes above cover, from first to last?",
    "Say in one sentence what the weather was like on those days.",
    "What should a gardener have done about all of that rain?",
];

pub fn measure(file: &Path) -> Result<Comparison> {
    let server = server(2);
    let model = load(file, &server, CACHE_TOKENS)?;
    let history = nine_turns(&model)?;
    let mut last = None;
    let cached_seconds = median_of_runs(|run| {
        let (token, cached) = tenth_turn(&model, &history, QUESTIONS[run])?;
        ensure!(cached >= HISTORY, "only {cached} tokens came from the prefix cache");
        last = Some((run, token));
        Ok(())
    })?;
    let (run, token) = last.context("nothing ran")?;
    drop(model);

    // Only the first request on a model finds nothing cached, so a round has one sample.
    let model = load(file, &server, CACHE_TOKENS)?;
    generate(&model, &prompt_of(0, 256), 1)?;
    let start = Instant::now();
    let (again, cached) = tenth_turn(&model, &history, QUESTIONS[run])?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(cached == 0, "{cached} tokens came from the prefix cache");
    // Steps of other sizes round differently.
    let logprob = token.logprob.context("it has no log-probability")?;
    ensure!(
        again.alternatives.iter().any(|&(id, it)| id == token.id && (it - logprob).abs() < 0.3),
        "with the prefix cache the token is {token:?}, and without it {again:?}"
    );
    Ok(vec![(OURS, 1e3 * cached_seconds), (RECOMPUTED, 1e3 * seconds)])
}

fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

fn prompt(model: &LanguageModel, messages: &[Value]) -> Result<Vec<u32>> {
    let conversation = serde_json::from_str(&serde_json::to_string(messages)?)?;
    model.tokenizer().encode_plain(&model.tokenizer().render(&conversation, true)?)
}

/// The messages of nine turns, with the model's own answers.
fn nine_turns(model: &LanguageModel) -> Result<Vec<Value>> {
    let mut messages = Vec::new();
    for turn in 0..9 {
        let days = 10 + 9 * turn..19 + 9 * turn;
        let notes =
            days.map(|day| format!("On day {day} we measured {} mm of rain. ", 10 + day * 7 % 80));
        messages.push(message("user", &(String::from_iter(notes) + "Please keep these notes in mind, for I will ask you about all of them at the end of our chat.")));
        let mut tokens = model.submit(greedy(model, &prompt(model, &messages)?, ANSWER_TOKENS)?)?;
        let ids = std::iter::from_fn(|| tokens.wait()).map(|token| Ok(token?.id));
        let answer = model.tokenizer().decode(&ids.collect::<Result<Vec<_>>>()?)?;
        messages.push(message("assistant", &answer));
    }
    Ok(messages)
}

/// The first token of the answer, and how many of the prompt's came from the prefix cache.
fn tenth_turn(model: &LanguageModel, history: &[Value], question: &str) -> Result<(Token, usize)> {
    let prompt = prompt(model, &[history, &[message("user", question)]].concat())?;
    let mut tokens = model.submit(Request { logprobs: Some(5), ..greedy(model, &prompt, 1)? })?;
    let token = tokens.wait().context("there is no answer")??;
    Ok((token, tokens.cached()))
}
