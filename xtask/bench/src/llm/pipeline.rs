//! Eight requests on two servers of one thread each, beside one such server.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use teletensor::models::LanguageModel;
use tensor_testkit::Server;

use super::counting::Count;
use super::{
    CONTEXT, Comparison, REQUESTS, counting_prompts, fixed_cache, generate, median_of_runs, server,
};
use crate::rows::{LIMIT, ONE_SERVER, OURS};

const TOKENS: usize = 64;
/// The token after so many is a number's last digit.
const PROMPT_TOKENS: usize = 257;

/// A model with the servers that have `split` of its layers.
fn load(file: &Path, split: &[f64]) -> Result<(LanguageModel, Vec<Server>)> {
    let servers = Vec::from_iter(split.iter().map(|_| server(1)));
    let devices = Vec::from_iter(servers.iter().map(Server::connect));
    let options = fixed_cache(REQUESTS * CONTEXT).split(split.into());
    Ok((LanguageModel::from_pretrained_on(file, &devices, &options)?, servers))
}

pub fn decode(file: &Path) -> Result<Comparison> {
    // The models run at once, each with its share of the requests.
    let rate = |splits: &[&[f64]]| {
        let models = splits.iter().map(|split| load(file, split)).collect::<Result<Vec<_>>>()?;
        let share = REQUESTS / models.len();
        let answer = |model: &LanguageModel, run, first: usize| {
            let answers =
                generate(model, &counting_prompts(model, run)?[first..][..share], TOKENS)?;
            for (count, answer) in Count::of_run(run)[first..].iter().zip(answers) {
                count.check(&model.tokenizer().decode(&answer)?, TOKENS)?;
            }
            anyhow::Ok(())
        };
        let seconds = median_of_runs(|run| {
            std::thread::scope(|scope| {
                let each = models.iter().zip((0..).step_by(share));
                let threads =
                    each.map(|((model, _), first)| scope.spawn(move || answer(model, run, first)));
                let mut threads = Vec::from_iter(threads).into_iter();
                threads.try_for_each(|it| it.join().map_err(|_| anyhow!("a thread panicked"))?)
            })
        })?;
        anyhow::Ok((REQUESTS * TOKENS) as f64 / seconds)
    };
    Ok(vec![
        (ONE_SERVER, rate(&[&[1.0]])?),
        // The first also has the head, whose weights are as many as eight layers'.
        (OURS, rate(&[&[11.0, 19.0]])?),
        // Two whole models read as many weights as a pipeline does, and never wait for each other.
        (LIMIT, rate(&[&[1.0], &[1.0]])?),
    ])
}

pub fn prefill(file: &Path) -> Result<Comparison> {
    let rate = |split: &[f64]| {
        let (model, _servers) = load(file, split)?;
        let tokenizer = model.tokenizer();
        let seconds = median_of_runs(|run| {
            let texts = Count::of_run(run).map(|count| count.long_prompt(PROMPT_TOKENS));
            let prompts = texts.iter().map(|(prompt, _)| tokenizer.encode(prompt));
            let answers = generate(&model, &prompts.collect::<Result<Vec<_>, _>>()?, 1)?;
            for ((prompt, expected), answer) in texts.iter().zip(answers) {
                let answer = tokenizer.decode(&answer)?;
                ensure!(answer == *expected, "{prompt:?} went on with {answer:?}");
            }
            Ok(())
        })?;
        anyhow::Ok((REQUESTS * PROMPT_TOKENS) as f64 / seconds)
    };
    Ok(vec![(ONE_SERVER, rate(&[1.0])?), (OURS, rate(&[1.0, 1.0])?)])
}
