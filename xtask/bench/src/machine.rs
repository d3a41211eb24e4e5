//! What the machine itself can do: the limit beside each row.

mod arithmetic;
pub mod link;

use std::time::Instant;

use anyhow::Result;
use teletensor::{CpuOptions, Device, Quantization};
use tensor_testkit::Transport;

use crate::hub::locate;
use crate::{Figures, ours};

/// A multiplication and an addition for each weight in the layers of [`ours::MODEL`].
const PREFILL_FLOP: f64 = 2.0 * 106.2e6;
/// Its keys and values for 2,048 tokens: 30 layers of 3 heads of 64, as `f32`.
const CACHE_BYTES: usize = 2 * 2048 * 30 * 3 * 64 * 4;
/// Three matmuls with each matrix of [`ours::TRAINED_MODEL`], for 4 rows of 128 tokens.
const FINETUNE_FLOP: f64 = 3.0 * 2.0 * 81.1e6 * 512.0;
/// MiniLM's 6 layers on 32 sentences of 64 tokens, padding included: the matrices, and attention.
const ENCODE_FLOP: f64 = 2.0 * 6.0 * (12.0 * 384.0 + 2.0 * 64.0) * 384.0 * 32.0 * 64.0;
/// The forward pass of one image, with direct convolutions.
const RESNET_FLOP: f64 = 2.0 * 1814.1e6;
const MOBILENET_FLOP: f64 = 2.0 * 300.8e6;
const CNN_FLOP: f64 = 2.0 * 10.34e6;
/// A step on one image adds two gradients for each layer, but none for the image.
const RESNET_STEP_FLOP: f64 = 3.0 * RESNET_FLOP - 2.0 * 118.0e6;
const CNN_STEP_FLOP: f64 = 3.0 * CNN_FLOP - 2.0 * 0.885e6;
/// Two matmuls for each of 8 heads of 40 over 4,096 positions. The backward pass has four more.
const ATTENTION_FLOP: f64 = 2.0 * 2.0 * 8.0 * 40.0 * 4096.0 * 4096.0;

pub fn measure(workload: &str, transport: Transport) -> Result<Figures> {
    let figure = match workload {
        "encode" => return Ok(at_peak(&[(workload, ENCODE_FLOP)])),
        "resnet" => {
            return Ok(at_peak(&[("resnet", RESNET_FLOP), ("resnet-16", 16.0 * RESNET_FLOP)]));
        }
        "mobilenet" => return Ok(at_peak(&[(workload, 8.0 * MOBILENET_FLOP)])),
        "resnet-train" => return Ok(at_peak(&[(workload, 8.0 * RESNET_STEP_FLOP)])),
        "cnn-train" => return Ok(at_peak(&[(workload, 64.0 * CNN_STEP_FLOP)])),
        "attention" => {
            let backward = ("attention-backward", 3.0 * ATTENTION_FLOP);
            return Ok(at_peak(&[("attention", ATTENTION_FLOP), backward]));
        }
        "rtt" => Some(1e6 * link::exchange(transport, None, 64, 5000)?),
        "bulk" => return Ok(each_way(link::bulk_rate(transport, None)?)),
        "decode" => Some(1.0 / scan(weight_bytes(None)?)?),
        "decode-2048" => Some(1.0 / scan(weight_bytes(None)? + CACHE_BYTES)?),
        "decode-q8_0" => Some(1.0 / scan(weight_bytes(Some(Quantization::Q8_0))?)?),
        "decode-q4_0" => Some(1.0 / scan(weight_bytes(Some(Quantization::Q4_0))?)?),
        "matmul" => arithmetic::peak().map(|peak| peak / 1e9),
        "prefill" => arithmetic::peak().map(|peak| peak / PREFILL_FLOP),
        "finetune" => arithmetic::peak().map(|peak| FINETUNE_FLOP / peak),
        // Small ops are bound by their bookkeeping, which a device in this process has too.
        "stream" | "train" => {
            return ours::measure(workload, &Device::cpu_with(&CpuOptions::default().threads(2)));
        }
        _ => None,
    };
    Ok(Vec::from_iter(figure.map(|figure| (workload.into(), figure))))
}

/// The milliseconds that each row's FLOPs take at the peak rate of multiply-adds.
fn at_peak(rows: &[(&str, f64)]) -> Figures {
    let Some(peak) = arithmetic::peak() else { return Vec::new() };
    rows.iter().map(|&(row, flop)| (row.to_owned(), 1e3 * flop / peak)).collect()
}

/// One rate for both rows of `bulk`.
pub fn each_way(rate: f64) -> Figures {
    vec![("bulk-up".into(), rate), ("bulk-down".into(), rate)]
}

fn weight_bytes(format: Option<Quantization>) -> Result<usize> {
    let stored = locate(ours::MODEL)?.join("model.safetensors").metadata()?.len();
    // 32 values take 64 bytes as they are stored.
    Ok(stored as usize / 64 * format.map_or(64, Quantization::block_bytes))
}

/// The seconds for two threads to read `bytes` of huge pages between them, each in four streams.
pub fn scan(bytes: usize) -> Result<f64> {
    let mut memory = memmap2::MmapMut::map_anon(bytes)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.fill(1);
    // Several passes, so that starting the threads counts for little.
    let passes = |half: &[u8]| {
        let (lines, _) = half.as_chunks::<64>();
        let quarter = lines.len() / 4;
        for _ in 0..8 {
            let lines = std::hint::black_box(lines);
            let turn =
                |i: usize| (0..4).map(|part| u64::from(lines[part * quarter + i][0])).sum::<u64>();
            std::hint::black_box((0..quarter).map(turn).sum::<u64>());
        }
    };
    Ok(best_seconds(|| {
        std::thread::scope(|scope| {
            memory.chunks(bytes.div_ceil(2)).for_each(|half| drop(scope.spawn(|| passes(half))))
        })
    }) / 8.0)
}

/// A limit is the best that the machine does, so of several runs the fastest counts.
fn best_seconds(work: impl Fn()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..8).map(time).fold(f64::MAX, f64::min)
}
