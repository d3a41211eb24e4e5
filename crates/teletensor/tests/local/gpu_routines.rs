//! The routines among which a GPU chooses, and the bound on its kernels.

use teletensor::{
    AttentionOptions, DType, Device, ErrorKind, GpuOptions, Quantization, Result, Tensor,
};
use tensor_testkit::conformance::routines::{self, PROBLEMS, Problem, RIVALS};

use crate::{cpu, gpu};

fn problem(name: &str) -> Problem {
    PROBLEMS.into_iter().find(|(known, _)| *known == name).unwrap().1
}

#[test]
fn the_routines_that_tuning_picks_give_what_the_cpu_gives() {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        assert_eq!(routines::check_all(dtype, &device).unwrap(), [""; 0]);
    }
}

/// lavapipe takes up to a minute to compile a kernel for tensor cores, so these are a sample.
/// `cargo xtask gpu-check` runs every routine on every problem.
#[test]
fn each_plain_routine_and_one_of_each_kind_for_tensor_cores_give_what_the_cpu_gives() {
    for number in 0..RIVALS {
        let Some(device) = gpu(GpuOptions::default().only_routine(number)) else { return };
        let refused = routines::check_all(DType::F32, &device).unwrap();
        // cubek sees no subgroups on a software adapter, and its third routine for sums needs them.
        assert!(
            refused.is_empty() || (&refused[..], number) == (&["sums"], 2),
            "{number}: {refused:?}"
        );
    }
    for (name, number) in
        [("convolution", 0), ("attention on a paged cache", 1), ("causal attention", 2)]
    {
        let device = gpu(GpuOptions::default().only_routine(number)).unwrap();
        routines::check(problem(name), DType::F16, &device).expect(name);
    }
}

#[test]
fn half_precision_layers_run_on_tensor_cores_and_f32_never_does() {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    let has_tensor_cores = device.has_tensor_cores(DType::F16).unwrap();
    assert!(has_tensor_cores || std::env::var_os("REQUIRE_TENSOR_CORES").is_none());
    let launches = || device.stats().unwrap().tensor_core_launches;
    // The convolution comes with both of its gradients, and attention's take five matmuls.
    for (wanted, count) in [("linear", 1), ("attention's gradients", 6), ("convolution", 3)] {
        for (dtype, count) in [(DType::F32, 0), (DType::F16, count * u64::from(has_tensor_cores))] {
            let before = launches();
            routines::check(problem(wanted), dtype, &device).unwrap();
            assert_eq!(launches() - before, count, "{wanted} in {dtype}");
        }
    }
}

#[test]
fn a_batch_of_single_rows_with_its_bias_is_one_launch() -> Result<()> {
    let Some(device) = gpu(GpuOptions::default()) else { return Ok(()) };
    let x = Tensor::from_vec(
        Vec::from_iter((0..11 * 96).map(|i| (i / 96) as f32)),
        [11, 1, 96],
        &device,
    )?;
    let weight = Tensor::from_vec(vec![0.5f32; 96 * 20], [96, 20], &device)?;
    let bias = Tensor::from_vec(vec![1f32; 20], [20], &device)?;
    let y = x.matmul(&weight)?.add(&bias)?;
    assert_eq!(y.to_vec::<f32>()?, Vec::from_iter((0..11 * 20).map(|i| (i / 20 * 48 + 1) as f32)));
    assert_eq!(device.stats()?.kernel_launches, 1);
    Ok(())
}

#[test]
fn top_k_of_a_vocabulary_is_the_cpus_in_few_launches() -> Result<()> {
    let Some(device) = gpu(GpuOptions::default()) else { return Ok(()) };
    let logits =
        Vec::from_iter((0..2 * 50_257u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 20) as f32));
    let [got, want] = [&device, &cpu()].map(|device| {
        let (values, places) =
            Tensor::from_slice(&logits, [2, 50_257], device)?.topk(40, 1, true)?;
        Result::<_>::Ok((values.to_vec::<f32>()?, places.to_vec::<i64>()?))
    });
    assert_eq!(got?, want?);
    assert_eq!(device.stats()?.kernel_launches, 5);
    Ok(())
}

#[test]
fn quantizing_gives_the_blocks_of_the_cpu() -> Result<()> {
    let Some(device) = gpu(GpuOptions::default()) else { return Ok(()) };
    // Each block has values within an ulp of where rounding turns, so a fused multiply-add changes some.
    let mut random = fastrand::Rng::with_seed(17);
    for (format, extreme) in [(Quantization::Q8_0, 127i32), (Quantization::Q4_0, 8)] {
        let mut values = Vec::new();
        for _ in 0..4000 {
            let largest = (random.f32() + 0.5) * 2f32.powi(random.i32(-12..12));
            values.push(if random.bool() { largest } else { -largest });
            values.extend(
                (0..31).map(|_| {
                    (random.i32(-extreme..extreme) as f32 + 0.5) * largest / extreme as f32
                }),
            );
        }
        let blocks = |device: &Device| {
            Tensor::from_slice(&values, [4000, 32], device)?.quantize(format)?.to_vec::<u8>()
        };
        assert!(blocks(&device)? == blocks(&cpu())?, "{format:?}");
    }
    Ok(())
}

#[test]
fn past_the_bound_on_kernels_chains_run_unfused_from_a_fixed_set() -> Result<()> {
    let Some(device) = gpu(GpuOptions::default().kernel_limit(3)) else { return Ok(()) };
    // The bits of `number` choose its ops, and its last ones the order of the dimensions too.
    let chain = |number: usize, device: &Device| {
        let start = Tensor::from_vec(Vec::from_iter((0..24u8).map(f32::from)), [2, 3, 4], device)?;
        let start = start.transpose(number % 3, 2)?;
        let mut x = start.clone();
        for bit in 0..6 {
            x = if number >> bit & 1 == 1 { x.neg()? } else { x.add(&start)? };
        }
        x.to_vec::<f32>()
    };
    for number in 0..64 {
        assert_eq!(chain(number, &device)?, chain(number, &cpu())?, "chain {number}");
    }
    let stats = device.stats()?;
    // Three chains, and then a negation, a sum of two tensors, and a sum of one with itself.
    assert_eq!((stats.kernel_compilations, stats.kernel_launches), (3 + 3, 3 + 61 * 6));
    chain(0, &device)?;
    assert_eq!(device.stats()?.kernel_launches, stats.kernel_launches + 1);
    Ok(())
}

#[test]
fn attentions_gradients_take_memory_in_proportion_to_the_length() -> Result<()> {
    // One matrix of scores is 4 MiB.
    let Some(device) = gpu(GpuOptions::default().memory_limit(3 << 20)) else { return Ok(()) };
    let [got, want] = [&device, &cpu()].map(|device| {
        let angles = Vec::from_iter((0..2 * 1024 * 8u16).map(|i| f32::from(i).sin()));
        let x = Tensor::from_vec(angles, [1, 2, 1024, 8], device)?.require_grad()?;
        x.attention(&x, &x, AttentionOptions::default().causal())?.sum()?.backward()?;
        x.grad().unwrap().to_vec::<f32>()
    });
    assert!(got?.iter().zip(want?).all(|(got, want)| (got - want).abs() < 1e-4));
    Ok(())
}

#[test]
fn shapes_at_the_edges_of_the_plans_run_within_their_memory() -> Result<()> {
    let Some(device) = gpu(GpuOptions::default().memory_limit(12 << 20)) else { return Ok(()) };
    let ones = |dims: &[usize], dtype| Tensor::ones([1], dtype, &device)?.expand(dims);
    let largest = |x: Result<Tensor>| x?.to_dtype(DType::F32)?.max()?.item::<f32>();
    let f32s = |dims: &[usize]| ones(dims, DType::F32);
    // Many short sequences, whose keys are not worth splitting.
    let x = f32s(&[4096, 8, 4, 16])?;
    assert_eq!(largest(x.attention(&x, &x, AttentionOptions::default()))?, 1.0);
    // A long inner dimension, whose parts are summed as `f32`.
    let long = ones(&[8, 1 << 21], DType::BF16)?;
    assert_eq!(largest(long.matmul(&long.t()?))?, (1 << 21) as f32);
    assert_eq!(largest(f32s(&[1, 1, 1024, 1024])?.adaptive_avg_pool2d([2, 2]))?, 1.0);

    let table = Tensor::zeros([1, 1], DType::I32, &device)?;
    let blockless = Tensor::zeros([0, 1, 1 << 20, 128], DType::F32, &device)?;
    let options = AttentionOptions::default().block_table(&table);
    let attended = f32s(&[1, 1, 1, 128])?.attention(&blockless, &blockless, options);
    crate::assert_fails(largest(attended), ErrorKind::InvalidUse, "block 0");
    Ok(())
}
