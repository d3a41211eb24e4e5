//! Times a row, and checks each call against PyTorch's result.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::{Figure, median_seconds};

/// `xtask/peers/torch_model_peer.py reference` writes it, from its table of rows.
const REFERENCE: &str = include_str!("reference.json");
const SAMPLES: usize = 64;

#[derive(Deserialize)]
struct Reference {
    /// The timed calls, after one to warm up.
    runs: usize,
    /// How far any sample may be from PyTorch's.
    tolerance: f32,
    /// The samples of each step of training, or the one set that every call of inference gives.
    results: Vec<Vec<f32>>,
}

/// The median milliseconds of `work`, which gives the numbers that it has read.
pub fn time_and_check(
    row: &str,
    mut work: impl FnMut() -> teletensor::Result<Vec<f32>>,
) -> Result<Figure> {
    let references: BTreeMap<String, Reference> = serde_json::from_str(REFERENCE)?;
    let reference = references.get(row).with_context(|| format!("{row} has no reference"))?;
    let mut results = Vec::new();
    let seconds = median_seconds(reference.runs, || {
        results.push(work()?);
        Ok(())
    })?;
    let wanted = reference.results.iter().cycle();
    for (call, (result, wanted)) in results.iter().zip(wanted).enumerate() {
        let samples = sample(result);
        ensure!(samples.len() == wanted.len(), "{row} gave {} numbers", result.len());
        for (got, expected) in samples.iter().zip(wanted) {
            let is_close = (got - expected).abs() <= reference.tolerance;
            ensure!(is_close, "call {call} of {row} gave {got}, and PyTorch {expected}");
        }
    }
    Ok((row.to_owned(), 1e3 * seconds))
}

/// Evenly spaced numbers, from the first to the last.
fn sample(result: &[f32]) -> Vec<f32> {
    if result.len() <= SAMPLES {
        return result.to_vec();
    }
    (0..SAMPLES).map(|i| result[i * (result.len() - 1) / (SAMPLES - 1)]).collect()
}
