//! The `llm-` workloads: a `LanguageModel` on a GGUF file, beside llama.cpp or beside itself.

mod api;
mod counting;
mod pipeline;
mod turn;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use teletensor::models::{LanguageModel, LoadOptions, Request, Tokens};
use tensor_testkit::{Server, Transport};

use self::counting::Count;
use crate::peers::{LLAMA, Peers};
use crate::rows::{LIMIT, OURS};
use crate::{Sides, machine, median_seconds};

/// How many runs are timed, after one to warm up.
const RUNS: usize = 3;
/// How many requests are made at once.
const REQUESTS: usize = 8;
/// The tokens of KV cache for each of them, as llama.cpp's side has.
const CONTEXT: usize = 512;

/// The figure of each side.
type Comparison = Vec<(&'static str, f64)>;

/// Nothing is measured without the peers' Python, which writes the files.
pub fn measure(workload: &str, peers: &Peers) -> Result<Sides> {
    let file = match workload {
        "llm-decode" | "llm-prefill" => peers.random_llama()?,
        _ => peers.smol_lm("q8_0")?,
    };
    let Some(file) = file else { return Ok(Vec::new()) };
    let comparison = match workload {
        "llm-decode" => decode(&file, peers)?,
        "llm-prefill" => prefill(&file, peers)?,
        "llm-batch" => batch(&file, peers)?,
        "llm-api" => api::concurrent(&file)?,
        "llm-far" => api::far(&file)?,
        "llm-turn" => turn::measure(&file)?,
        "llm-pipeline" => pipeline::decode(&file)?,
        "llm-pipeline-prefill" => pipeline::prefill(&file)?,
        _ => bail!("there is no workload {workload}"),
    };
    let side = |(side, figure)| (side, vec![(workload.to_owned(), figure)]);
    Ok(comparison.into_iter().map(side).collect())
}

/// A server without a store, which would write the weights to the disk in each round.
fn server(threads: usize) -> Server {
    Server::start(Transport::Ws, &["--no-store", "--threads", &threads.to_string()])
}

fn load(file: &Path, server: &Server, cache_tokens: usize) -> Result<LanguageModel> {
    Ok(LanguageModel::from_pretrained_on(file, &[server.connect()], &fixed_cache(cache_tokens))?)
}

/// The KV cache is made whole at the start, as llama.cpp's is, and does not grow while runs are timed.
fn fixed_cache(tokens: usize) -> LoadOptions {
    LoadOptions::default().context(tokens).cache_tokens(tokens)
}

/// A greedy request that no token stops.
fn greedy(model: &LanguageModel, prompt: &[u32], max_tokens: usize) -> Result<Request> {
    let mut sampling = model.generation_config(false)?;
    sampling.stop.clear();
    Ok(Request { prompt: prompt.into(), max_tokens, sampling, seed: None, logprobs: None })
}

/// `count` greedy tokens after each of `prompts`, all at once. The prompts must be new to the model.
fn generate(model: &LanguageModel, prompts: &[Vec<u32>], count: usize) -> Result<Vec<Vec<u32>>> {
    let requests = prompts.iter().map(|prompt| Ok(model.submit(greedy(model, prompt, count)?)?));
    let answer = |mut tokens: Tokens| {
        let ids = std::iter::from_fn(|| tokens.wait()).map(|token| Ok(token?.id));
        let ids = ids.collect::<Result<Vec<_>>>()?;
        ensure!(ids.len() == count, "a request for {count} tokens got {}", ids.len());
        // Two counts may start with the same two digits.
        ensure!(tokens.cached() <= 2, "{} tokens came from the prefix cache", tokens.cached());
        Ok(ids)
    };
    requests.collect::<Result<Vec<_>>>()?.into_iter().map(answer).collect()
}

/// `tokens` over the seconds that each side takes to generate `count` tokens after the prompts of
/// a run. llama.cpp checks the answers of the last run.
fn beside_llama_cpp(
    file: &Path,
    peers: &Peers,
    prompts_of: impl Fn(&LanguageModel, usize) -> Result<Vec<Vec<u32>>>,
    sequences: usize,
    count: usize,
    tokens: usize,
) -> Result<Comparison> {
    let server = server(2);
    let model = load(file, &server, sequences * CONTEXT)?;
    let runs = (0..=RUNS).map(|run| prompts_of(&model, run)).collect::<Result<Vec<_>>>()?;
    let mut answers = Vec::new();
    let ours = median_of_runs(|run| {
        answers = generate(&model, &runs[run], count)?;
        Ok(())
    })?;
    drop(model);
    drop(server);
    let theirs = peers.llama_seconds(file, &json!({ "runs": runs, "answers": answers }))?;
    Ok(vec![(OURS, tokens as f64 / ours), (LLAMA, tokens as f64 / theirs)])
}

/// The median seconds of `work`, which gets the number of its run: 0 warms up.
fn median_of_runs(mut work: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut run = 0;
    median_seconds(RUNS, || {
        run += 1;
        work(run - 1)
    })
}

/// One prompt that shares no prefix with another run's.
fn prompt_of(run: usize, length: usize) -> Vec<Vec<u32>> {
    vec![(1000 * (run as u32 + 1)..).take(length).collect()]
}

fn decode(file: &Path, peers: &Peers) -> Result<Comparison> {
    let mut sides = beside_llama_cpp(file, peers, |_, run| Ok(prompt_of(run, 1)), 1, 32, 32)?;
    sides.push((LIMIT, 1.0 / machine::scan(file.metadata()?.len() as usize)?));
    Ok(sides)
}

fn prefill(file: &Path, peers: &Peers) -> Result<Comparison> {
    beside_llama_cpp(file, peers, |_, run| Ok(prompt_of(run, 128)), 1, 1, 128)
}

fn counting_prompts(model: &LanguageModel, run: usize) -> Result<Vec<Vec<u32>>> {
    Count::of_run(run).iter().map(|count| Ok(model.tokenizer().encode(&count.prompt())?)).collect()
}

fn batch(file: &Path, peers: &Peers) -> Result<Comparison> {
    beside_llama_cpp(file, peers, counting_prompts, REQUESTS, 64, REQUESTS * 64)
}
