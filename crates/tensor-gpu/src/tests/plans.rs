//! Judges by counts the launches of one layer and the head of an 8B Llama, on the properties of a real GPU.

use std::collections::HashSet;
use std::sync::Arc;

use tensor_core::{AttentionOptions, DType, Device, Quantization, Result, Tensor};
use tensor_nn::KvCache;

use super::recorder::{self, Launch, Launches};
use crate::GpuOptions;
use crate::gpu::Gpu;
use crate::kernels::attention::teams::Teams;
use crate::kernels::matmul::registers::Tiling;
use crate::pool::ALIGNMENT;

const HIDDEN: usize = 4096;
const INTERMEDIATE: usize = 14_336;
const VOCABULARY: usize = 128_256;
const HEADS: usize = 32;
const KEY_HEADS: usize = 8;
const HEAD: usize = 128;
const CONTEXT: usize = 8192;
/// `[out, in]` of the queries, keys and values; the attention's output; the MLP's two; and the head.
const WEIGHTS: [[usize; 2]; 5] = [
    [(HEADS + 2 * KEY_HEADS) * HEAD, HIDDEN],
    [HIDDEN, HIDDEN],
    [2 * INTERMEDIATE, HIDDEN],
    [HIDDEN, INTERMEDIATE],
    [VOCABULARY, HIDDEN],
];
/// A launch that has a buffer of so many bytes is large. The smallest weight has twice as many.
const LARGE: u64 = 4 << 20;

struct Llama {
    device: Device,
    launches: Launches,
    weights: Vec<Tensor>,
    format: Option<Quantization>,
    /// Of the activations.
    dtype: DType,
}

impl Llama {
    fn new(format: Option<Quantization>, routine: usize) -> Option<Self> {
        super::adapter()?;
        let properties = GpuOptions::default().open(0).unwrap().runtime.client.properties().clone();
        let (runtime, launches) = recorder::open(properties);
        let gpu =
            Gpu::new(Arc::new(runtime), 80 << 30, &GpuOptions::default().only_routine(routine));
        let device = Device::from_backend("recorder", crate::options::backend(gpu, "recorder"));
        let weight = |[rows, columns]: [usize; 2]| match format {
            Some(format) => Tensor::zeros(
                [rows, columns / format.block_len() * format.block_bytes()],
                DType::U8,
                &device,
            ),
            None => Tensor::zeros([rows, columns], DType::BF16, &device),
        };
        let weights = WEIGHTS.map(|dims| weight(dims).unwrap()).into();
        Some(Self {
            device,
            launches,
            weights,
            format,
            dtype: if format.is_some() { DType::F32 } else { DType::BF16 },
        })
    }

    fn project(&self, x: &Tensor, weight: usize) -> Result<Tensor> {
        match self.format {
            Some(format) => x.matmul_quantized(&self.weights[weight], format),
            None => x.matmul(&self.weights[weight].t()?),
        }
    }

    /// What `work` launches, with its result kept.
    fn record<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<Vec<Launch>> {
        self.device.sync()?;
        self.launches.lock().clear();
        let _kept = work()?;
        self.device.sync()?;
        let mut launches = std::mem::take(&mut *self.launches.lock());
        // Those that only compile a kernel have a small stand-in for each buffer.
        launches.retain(|it| it.buffer_bytes.iter().any(|bytes| *bytes > ALIGNMENT));
        Ok(launches)
    }

    /// The launches of a layer on `tokens` of each of `batch` sequences, and those of the head.
    fn step(&self, batch: usize, tokens: usize) -> Result<[Vec<Launch>; 2]> {
        let zeros = |dims: &[usize]| Tensor::zeros(dims, self.dtype, &self.device);
        let mut cache = KvCache::new([batch, KEY_HEADS, CONTEXT, HEAD], self.dtype, &self.device)?;
        let position = Tensor::full([batch], CONTEXT - tokens, DType::I32, &self.device)?;
        let angles = zeros(&[tokens, HEAD / 2])?;
        let scale = zeros(&[HIDDEN])?;
        let mut x = zeros(&[batch, tokens, HIDDEN])?;
        let layer = self.record(|| {
            let all = self.project(&x.rms_norm(&scale, 1e-5)?, 0)?;
            let all = all.reshape([batch, tokens, HEADS + 2 * KEY_HEADS, HEAD])?.transpose(1, 2)?;
            let rotated = all.narrow(1, 0, HEADS + KEY_HEADS)?.rope(&angles, &angles)?;
            let queries = rotated.narrow(1, 0, HEADS)?;
            let keys = rotated.narrow(1, HEADS, KEY_HEADS)?;
            let values = all.narrow(1, HEADS + KEY_HEADS, KEY_HEADS)?;
            let attended =
                cache.attend([&queries, &keys, &values], &position, AttentionOptions::default())?;
            x.add_(
                &self.project(&attended.transpose(1, 2)?.reshape([batch, tokens, HIDDEN])?, 1)?,
            )?;
            let up = self.project(&x.rms_norm(&scale, 1e-5)?, 2)?;
            let active = up.narrow(2, 0, INTERMEDIATE)?.silu()?.mul(&up.narrow(
                2,
                INTERMEDIATE,
                INTERMEDIATE,
            )?)?;
            x.add_(&self.project(&active, 3)?)
        })?;
        Ok([layer, self.record(|| self.project(&x.narrow(1, tokens - 1, 1)?, 4))?])
    }
}

fn assert_large_launches_fill_the_device(launches: &[Launch]) {
    // A cache write has a large buffer, but touches only its tokens.
    let is_large = |it: &&Launch| {
        it.name() != "write_tokens" && it.buffer_bytes.iter().any(|bytes| *bytes >= LARGE)
    };
    let large = Vec::from_iter(launches.iter().filter(is_large).map(|it| (it.name(), it.groups)));
    assert!(!large.is_empty() && large.iter().all(|(_, groups)| *groups >= 128), "{large:#?}");
}

#[test]
fn a_decode_step_fills_the_device_and_reads_each_weight_and_each_cached_key_once() -> Result<()> {
    for format in
        [None, Some(Quantization::Q8_0), Some(Quantization::Q4_0), Some(Quantization::Q4_K)]
    {
        let Some(llama) = Llama::new(format, 0) else { return Ok(()) };
        for batch in [1, 16] {
            let [mut launches, head] = llama.step(batch, 1)?;
            let names = Vec::from_iter(launches.iter().map(Launch::name));
            assert!(names.len() <= 10, "{format:?}, {batch}: {names:#?}");
            launches.extend(head);
            assert_large_launches_fill_the_device(&launches);

            // A workgroup reads all of its columns' weights, and no others. Its second buffer is the weight.
            for (weight, [columns, _]) in llama.weights.iter().zip(WEIGHTS) {
                let bytes = (weight.numel() * weight.dtype().size()) as u64;
                let readers = launches.iter().filter(|it| {
                    it.buffer_bytes
                        .get(1)
                        .is_some_and(|size| (bytes..bytes + bytes / 32).contains(size))
                });
                let read =
                    readers.filter_map(|it| Some(it.groups * it.config::<Tiling>()?.columns()));
                assert_eq!(read.sum::<usize>(), columns, "{format:?}, {batch}");
            }

            // The workgroups of a key head share out its keys, and each serves all of that head's queries.
            let readers = Vec::from_iter(
                launches.iter().filter_map(|it| Some((it.groups, it.config::<Teams>()?))),
            );
            let [(groups, teams)] = readers[..] else { panic!("{readers:?}") };
            assert!(teams.splits_keys && groups % (batch * KEY_HEADS) == 0, "{readers:?}");
            assert_eq!((teams.rows, teams.slabs(HEAD)), (HEADS / KEY_HEADS, 1));

            let ids =
                |launches: &[Launch]| HashSet::<_>::from_iter(launches.iter().map(Launch::id));
            assert!(
                llama.step(batch, 1)?.iter().all(|again| ids(again).is_subset(&ids(&launches)))
            );
        }
    }
    Ok(())
}

#[test]
fn a_prompt_fills_the_device_whichever_routine_is_the_fastest() -> Result<()> {
    for (format, routine) in [None, Some(Quantization::Q4_0)]
        .into_iter()
        .flat_map(|it| (0..5).map(move |routine| (it, routine)))
    {
        let Some(llama) = Llama::new(format, routine) else { return Ok(()) };
        for tokens in [16, 2048] {
            let before = llama.device.stats()?.tensor_core_launches;
            let [layer, _] = llama.step(1, tokens)?;
            assert_large_launches_fill_the_device(&layer);
            if format.is_none() && tokens == 2048 {
                assert!(llama.device.stats()?.tensor_core_launches - before >= 5);
            }
        }
    }
    Ok(())
}

#[test]
fn the_gradients_of_a_large_batchs_attention_run_on_tensor_cores() -> Result<()> {
    let Some(llama) = Llama::new(None, 0) else { return Ok(()) };
    let x = Tensor::zeros([8, HEADS, 2048, 64], DType::BF16, &llama.device)?.require_grad()?;
    let y = x.attention(&x, &x, AttentionOptions::default().causal())?;
    let launches = llama.record(|| y.backward_with(&x.detach()))?;
    assert!(launches.iter().any(|it| it.name() == "softmax_gradient"));
    assert!(launches.iter().all(|it| it.config::<Tiling>().is_none()));
    Ok(())
}
