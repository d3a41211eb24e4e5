//! What is reported: each row with its peers and its goals.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::peers::{BANDWIDTH, BURN, BURN_FUSION, LLAMA, TORCH};

pub const OURS: &str = "ours";
pub const LIMIT: &str = "limit";
/// What stands in a peer's place where a row has none.
pub const NEAR: &str = "without the delay";
pub const USUAL: &str = "at the usual size";
pub const ONE_AT_A_TIME: &str = "one at a time";
pub const RECOMPUTED: &str = "computed again";
pub const ONE_SERVER: &str = "on one server";
const UNCOMPILED: &str = "uncompiled";
pub const GOAL: &str = "a fixed goal";

pub struct Row {
    pub workload: &'static str,
    name: &'static str,
    unit: &'static str,
    /// The fastest of these is what we are compared with.
    pub peers: &'static [&'static str],
    /// The ratio that must be reached, and the one that is aimed at; 0 for none.
    goals: [f64; 2],
    /// The share of the machine's limit that also meets the target.
    share_of_limit: Option<f64>,
}

const fn row(
    workload: &'static str,
    name: &'static str,
    unit: &'static str,
    peers: &'static [&'static str],
    goals: [f64; 2],
) -> Row {
    Row { workload, name, unit, peers, goals, share_of_limit: None }
}

pub const CPU_ROWS: &[Row] = &[
    row("rtt", "rtt", "µs", &[BURN, BURN_FUSION], [1.0, 2.5]),
    row("stream", "stream", "k ops/s", &[BURN, BURN_FUSION], [3.0, 12.0]),
    row("bulk", "bulk-up", "MiB/s", &[BURN, BURN_FUSION], [2.0, 5.0]).or_share_of_limit(0.85),
    row("bulk", "bulk-down", "MiB/s", &[BURN, BURN_FUSION], [2.0, 7.0]),
    row("train", "train", "µs", &[BURN, BURN_FUSION], [1.5, 3.5]),
    row("rtt-iroh", "rtt", "µs", &[BURN, BURN_FUSION], [0.0, 1.5]),
    row("stream-iroh", "stream", "k ops/s", &[BURN, BURN_FUSION], [0.0, 8.0]),
    row("bulk-iroh", "bulk-up", "MiB/s", &[BURN, BURN_FUSION], [0.0, 1.5]),
    row("bulk-iroh", "bulk-down", "MiB/s", &[BURN, BURN_FUSION], [0.0, 1.5]),
    row("matmul", "matmul", "GFLOP/s", &[TORCH, BURN, BURN_FUSION], [0.85, 1.0]),
    row("decode", "decode", "tokens/s", &[LLAMA], [0.9, 1.25]).or_share_of_limit(0.9),
    row("decode-2048", "decode-2048", "tokens/s", &[LLAMA], [0.0, 0.0]),
    row("decode-q8_0", "decode-q8_0", "tokens/s", &[LLAMA], [0.0, 1.2]),
    row("decode-q4_0", "decode-q4_0", "tokens/s", &[LLAMA], [0.0, 1.1]),
    row("prefill", "prefill", "tokens/s", &[TORCH, LLAMA], [0.8, 1.2]),
    row("finetune", "finetune", "s", &[TORCH], [0.8, 1.6]),
    row("encode", "encode", "ms", &[TORCH], [0.0, 1.2]),
    row("resnet", "resnet", "ms", &[TORCH], [0.0, 1.2]),
    row("resnet", "resnet-16", "ms", &[TORCH], [0.0, 1.2]),
    row("mobilenet", "mobilenet", "ms", &[TORCH], [0.0, 1.2]),
    row("resnet-train", "resnet-train", "ms", &[TORCH], [0.0, 1.1]),
    row("resnet-train", "resnet-train-memory", "MiB", &[TORCH], [0.0, 1.0]),
    row("cnn-train", "cnn-train", "ms", &[TORCH], [0.0, 1.1]),
    row("attention", "attention", "ms", &[TORCH], [0.0, 1.1]),
    row("attention", "attention-backward", "ms", &[TORCH], [0.0, 1.1]),
    row("llm-decode", "llm-decode", "tokens/s", &[LLAMA], [0.0, 1.2]),
    row("llm-prefill", "llm-prefill", "tokens/s", &[LLAMA], [0.0, 1.0]),
    row("llm-batch", "llm-batch", "tokens/s", &[LLAMA], [0.0, 1.2]),
    row("llm-api", "llm-api", "tokens/s", &[ONE_AT_A_TIME], [0.0, 3.0]),
    row("llm-turn", "llm-turn", "ms", &[RECOMPUTED], [0.0, 10.0]),
    row("llm-pipeline", "llm-pipeline", "tokens/s", &[ONE_SERVER], [0.0, 1.6]),
    row("llm-pipeline-prefill", "llm-pipeline-prefill", "tokens/s", &[ONE_SERVER], [0.0, 0.0]),
    row("llm-far", "llm-far", "tokens/s", &[NEAR], [0.0, 0.9]),
    row("torch-op", "torch-op", "ms", &[TORCH], [0.0, 0.7]),
    row("torch-generate", "torch-generate", "ms", &[TORCH], [0.0, 1.1]),
    row("torch-lora", "torch-lora", "ms", &[TORCH], [0.0, 1.0]),
    row("torch-encode", "torch-encode", "ms", &[TORCH], [0.0, 1.2]),
    row("torch-resnet", "torch-resnet", "ms", &[TORCH], [0.0, 1.2]),
    row("torch-resnet-16", "torch-resnet-16", "ms", &[TORCH], [0.0, 1.2]),
    row("torch-mobilenet", "torch-mobilenet", "ms", &[TORCH], [0.0, 1.2]),
    row("torch-resnet-train", "torch-resnet-train", "ms", &[TORCH], [0.0, 1.1]),
    row("torch-cnn-train", "torch-cnn-train", "ms", &[TORCH], [0.0, 1.1]),
    row("torch-attention", "torch-attention", "ms", &[TORCH], [0.0, 1.1]),
    row("torch-attention-backward", "torch-attention-backward", "ms", &[TORCH], [0.0, 1.1]),
    row("torch-compiled", "torch-compiled", "ms", &[UNCOMPILED], [0.0, 3.0]),
    row("torch-far-generate", "torch-far-generate", "ms", &[NEAR], [0.0, 0.85]),
    row("torch-far-train", "torch-far-train", "ms", &[NEAR], [0.0, 0.85]),
    row("served-generate", "served-generate", "ms", &[TORCH], [0.0, 0.8]),
    row("served-lora", "served-lora", "ms", &[TORCH], [0.0, 0.9]),
    row("served-encode", "served-encode", "ms", &[TORCH], [0.0, 0.9]),
    row("served-resnet-train", "served-resnet-train", "ms", &[TORCH], [0.0, 0.9]),
    row("served-op", "served-op", "µs", &[GOAL], [0.0, 1.0]),
    row("far-decode", "greedy", "tokens/s", &[NEAR], [0.0, 0.9]),
    row("far-decode", "sampled", "tokens/s", &[NEAR], [0.0, 0.9]),
    row("far-decode", "step", "bytes", &[GOAL], [0.0, 1.0]),
    row("far-split", "split", "tokens/s", &[NEAR], [0.0, 0.9]),
    row("far-train", "train", "µs", &[NEAR], [0.0, 0.8]),
    row("far-bulk", "bulk-up", "MiB/s", &[GOAL], [0.0, 1.0]),
    row("far-bulk", "bulk-down", "MiB/s", &[GOAL], [0.0, 1.0]),
    row("far-bulk-iroh", "bulk-up", "MiB/s", &[GOAL], [0.0, 1.0]),
    row("far-bulk-iroh", "bulk-down", "MiB/s", &[GOAL], [0.0, 1.0]),
    // Ten times the work in twelve times the time.
    row("scale-stream", "stream", "k ops/s", &[USUAL], [0.0, 0.833]),
    row("scale-bulk", "bulk-up", "MiB/s", &[USUAL], [0.0, 0.833]),
    row("scale-bulk", "bulk-down", "MiB/s", &[USUAL], [0.0, 0.833]),
    row("scale-bulk", "memory", "MiB", &[GOAL], [0.0, 0.95]),
    row("scale-tensors", "tensors", "k/s", &[USUAL], [0.0, 0.833]),
    row("scale-clients", "clients", "k ops/s", &[USUAL], [0.0, 0.8]),
    row("scale-clients", "slowest", "% of the mean", &[GOAL], [0.0, 1.0]),
];

const SOFTWARE_GPU_ROWS: &[Row] = &[
    row("gpu-stream", "gpu-stream", "k ops/s", &[BURN, BURN_FUSION], [0.0, 5.0]),
    row("gpu-matmul", "gpu-matmul-f32", "GFLOP/s", &[BURN, BURN_FUSION], [0.0, 0.95]),
    row("gpu-matmul", "gpu-matmul-f16", "GFLOP/s", &[BURN, BURN_FUSION], [0.0, 0.95]),
    row("gpu-attention", "gpu-attention", "GFLOP/s", &[BURN, BURN_FUSION], [0.0, 0.95]),
    row("decode", "decode", "tokens/s", &[], [0.0, 0.0]),
];

const REAL_GPU_ROWS: &[Row] = &[
    row("gpu-stream", "gpu-stream", "k ops/s", &[], [0.0, 0.0]),
    row("gpu-matmul", "gpu-matmul-f32", "GFLOP/s", &[TORCH], [0.0, 0.6]),
    row("gpu-matmul", "gpu-matmul-f16", "GFLOP/s", &[TORCH], [0.0, 0.6]),
    row("gpu-attention", "gpu-attention", "GFLOP/s", &[TORCH], [0.0, 0.5]),
    row("gpu-decode", "gpu-decode-bf16", "tokens/s", &[TORCH], [0.0, 1.5]),
    row("gpu-decode", "gpu-decode-bf16-reads", "GB/s", &[BANDWIDTH], [0.0, 0.6]),
    row("gpu-decode", "gpu-decode-q4_0", "tokens/s", &[TORCH], [0.0, 1.5]),
    row("gpu-decode", "gpu-decode-q4_0-reads", "GB/s", &[BANDWIDTH], [0.0, 0.6]),
];

/// The rows of a software adapter, or of a real GPU.
pub fn for_gpu(is_software: bool) -> &'static [Row] {
    if is_software { SOFTWARE_GPU_ROWS } else { REAL_GPU_ROWS }
}

/// The peers of any of `rows`, each once.
pub fn peers_of(rows: &[&Row]) -> Vec<&'static str> {
    let peers: BTreeSet<_> = rows.iter().flat_map(|row| row.peers.iter().copied()).collect();
    Vec::from_iter(peers)
}

#[derive(Serialize)]
pub struct Measured {
    pub row: String,
    /// The heading of its panel in the chart.
    #[serde(skip)]
    pub group: &'static str,
    /// The hardware that the server hosted.
    device: String,
    unit: &'static str,
    ours: Option<f64>,
    peer: Option<&'static str>,
    peer_figure: Option<f64>,
    /// Above 1, we are faster.
    pub ratio: Option<f64>,
    floor: Option<f64>,
    pub target: Option<f64>,
    /// The share of `limit` that also meets the target.
    target_share_of_limit: Option<f64>,
    pub misses_target: bool,
    limit: Option<f64>,
    missing_peers: Vec<&'static str>,
}

impl Row {
    const fn or_share_of_limit(self, share: f64) -> Self {
        Self { share_of_limit: Some(share), ..self }
    }

    fn group(&self) -> &'static str {
        match self.workload.split('-').next() {
            Some("rtt" | "stream" | "bulk" | "train") => "The link",
            Some("llm") => "Language models",
            Some("torch") => "PyTorch programs",
            Some("served") => "The PyTorch backend",
            Some("far") => "A long link",
            Some("scale") => "Ten times the size",
            Some("gpu") => "GPU",
            _ => "Kernels and models",
        }
    }

    pub fn result(
        &self,
        device: &str,
        figure: impl Fn(&str, &'static str) -> Option<f64>,
    ) -> Measured {
        let speed = |figure: f64| {
            if matches!(self.unit, "µs" | "ms" | "s" | "bytes" | "MiB") {
                1.0 / figure
            } else {
                figure
            }
        };
        let measured = self.peers.iter().filter_map(|&peer| Some((peer, figure(self.name, peer)?)));
        let (peer, peer_figure) = measured.max_by(|a, b| speed(a.1).total_cmp(&speed(b.1))).unzip();
        let ours = figure(self.name, OURS);
        let limit = figure(self.name, LIMIT);
        let ratio_to = |other: Option<f64>| Some(speed(ours?) / speed(other?));
        let ratio = ratio_to(peer_figure);
        let is_near_limit =
            ratio_to(limit).zip(self.share_of_limit).is_some_and(|(got, wanted)| got >= wanted);
        Measured {
            row: format!(
                "{}{}{}",
                ["far", "scale"]
                    .into_iter()
                    .find(|group| self.workload.starts_with(group))
                    .map_or(String::new(), |group| format!("{group}: ")),
                self.name,
                if self.workload.ends_with("-iroh") { " iroh" } else { "" }
            ),
            group: self.group(),
            device: device.into(),
            unit: self.unit,
            ours,
            peer,
            peer_figure,
            ratio,
            floor: Some(self.goals[0]).filter(|goal| *goal > 0.0),
            target: Some(self.goals[1]).filter(|goal| *goal > 0.0),
            target_share_of_limit: self.share_of_limit,
            misses_target: ratio.is_some_and(|ratio| ratio < self.goals[1]) && !is_near_limit,
            limit,
            missing_peers: self
                .peers
                .iter()
                .copied()
                .filter(|peer| figure(self.name, peer).is_none())
                .collect(),
        }
    }
}

/// The results as a Markdown table.
pub fn table(results: &[Measured]) -> String {
    let header =
        "| workload | unit | ours | compared with | ratio | floor | target | machine's limit |";
    format!("{header}\n{}|\n{}", "|---".repeat(8), table_rows(results))
}

/// The lines of [`table`] below its header.
pub fn table_rows(results: &[Measured]) -> String {
    let number = |figure: Option<f64>| {
        figure.map_or(String::new(), |it| {
            format!("{it:.*}", usize::from(it < 100.0) + usize::from(it < 10.0))
        })
    };
    let missed = |is_missed: bool| if is_missed { ", missed" } else { "" };
    let mut text = String::new();
    for it in results {
        let absent = if it.missing_peers.is_empty() { "" } else { "missing" };
        let peer =
            it.peer.map_or(absent.into(), |peer| format!("{} ({peer})", number(it.peer_figure)));
        let ratio = it.ratio.map_or(String::new(), |ratio| format!("{ratio:.2}×"));
        let floor = it.floor.map_or(String::new(), |floor| {
            format!("{floor}×{}", missed(it.ratio.is_some_and(|ratio| ratio < floor)))
        });
        let alternative = it
            .target_share_of_limit
            .map_or(String::new(), |share| format!(" or {:.0}% of the limit", 100.0 * share));
        let target = it.target.map_or(String::new(), |target| {
            format!("{target}×{alternative}{}", missed(it.misses_target))
        });
        let cells = [
            it.row.clone(),
            it.unit.into(),
            number(it.ours),
            peer,
            ratio,
            floor,
            target,
            number(it.limit),
        ];
        text += &format!("| {} |\n", cells.join(" | "));
    }
    text
}

/// The peers that some row has no figure of, each once.
pub fn missing_peers(results: &[Measured]) -> Vec<&'static str> {
    let peers: BTreeSet<_> = results.iter().flat_map(|it| it.missing_peers.clone()).collect();
    Vec::from_iter(peers)
}
