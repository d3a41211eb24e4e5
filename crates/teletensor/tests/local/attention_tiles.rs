//! Attention over many queries on a CPU, and its gradients.

use teletensor::{AttentionOptions, CpuOptions, DType, Device, Result, Tensor};

/// The result and the three gradients of a problem of `seed`'s choice, whose inputs are rounded to
/// `stored` and then given as `dtype`.
fn solve(seed: u64, device: &Device, stored: DType, dtype: DType) -> Result<Vec<Vec<f64>>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let [batch, key_heads, group] = [1..3, 1..3, 1..4].map(|range| random.usize(range));
    let queries = [1, 10, 17, 64, 70, 300][random.usize(..6)];
    let [size, value_size] = [1, 1].map(|_| [1, 8, 40, 64, 136][random.usize(..5)]);
    let is_paged = random.u8(..4) == 0;
    let keys = (queries + random.usize(..150)).next_multiple_of(if is_paged { 50 } else { 1 });
    let mut input = |[batch, heads, len, size]: [usize; 4]| {
        let values =
            Vec::from_iter((0..batch * heads * len * size).map(|_| 2.0 * random.f32() - 1.0));
        let x = Tensor::from_vec(values, [batch, heads, len, size], device)?
            .to_dtype(stored)?
            .to_dtype(dtype)?;
        let x = if random.bool() { x.transpose(1, 2)?.contiguous()?.transpose(1, 2)? } else { x };
        x.require_grad()
    };
    let [blocks, len] = if is_paged { [5, 50] } else { [batch, keys] };
    let q = input([batch, key_heads * group, queries, size])?;
    let k = input([blocks, key_heads, len, size])?;
    let v = input([blocks, key_heads, len, value_size])?;
    let gradient = input([batch, key_heads * group, queries, value_size])?.detach();

    let mut integers = |dims: &[usize], end: usize| {
        let values = Vec::from_iter((0..dims.iter().product()).map(|_| random.i64(0..end as i64)));
        Tensor::from_vec(values, dims, device)
    };
    let table = integers(&[batch, keys / 50], 5)?;
    let positions = integers(&[batch], keys - queries + 1)?;
    // Some queries see no key.
    let by_query = integers(&[queries, keys], 3)?.mul(&integers(&[queries, 1], 9)?)?.gt(0)?;
    let by_key = integers(&[batch, 1, 1, keys], 4)?.to_dtype(dtype)?.neg()?;
    let mut options = AttentionOptions::default();
    options = [options, options.causal(), options.causal_from(&positions)][random.usize(..3)];
    options = [options, options, options.window(random.usize(1..120))][random.usize(..3)];
    options = [options, options.mask(&by_query), options.mask(&by_key)][random.usize(..3)];
    options = [options, options.scale(1.0), options.softcap(0.5)][random.usize(..3)];
    let y = q.attention(&k, &v, if is_paged { options.block_table(&table) } else { options })?;
    y.backward_with(&gradient)?;
    let all = [y.detach()].into_iter().chain([q, k, v].map(|it| it.take_grad().unwrap()));
    all.map(|it| it.to_dtype(DType::F64)?.to_vec()).collect()
}

#[test]
fn tiles_give_what_the_decomposition_gives() -> Result<()> {
    let (reference, portable) =
        (crate::core_only(), CpuOptions::default().portable(true).threads(3));
    let devices = [crate::cpu(), Device::cpu_with(&portable)];
    for seed in 0..60 {
        let (dtype, tolerance) =
            [(DType::F32, 1e-5), (DType::F32, 1e-5), (DType::F64, 1e-12), (DType::F16, 2e-3)]
                [seed as usize % 4];
        let want = solve(seed, &reference, dtype, DType::F64)?;
        for device in &devices {
            for (which, (got, want)) in
                solve(seed, device, dtype, dtype)?.iter().zip(&want).enumerate()
            {
                let largest = want.iter().fold(1.0, |most, it| it.abs().max(most));
                let is_near = |(got, want): (&f64, &f64)| (got - want).abs() <= tolerance * largest;
                assert!(
                    got.iter().zip(want).all(is_near),
                    "result {which} of seed {seed} on {}",
                    device.name()?
                );
            }
        }
    }
    Ok(())
}

/// At 8,192 positions, the scores of one head alone would take 256 MiB.
#[test]
fn the_backward_pass_takes_memory_in_proportion_to_the_length() -> Result<()> {
    for len in [2048, 8192] {
        let limit = 2048 * len as u64;
        let device = &Device::cpu_with(&CpuOptions::default().threads(2).memory_limit(limit));
        let [q, k, v] =
            [(); 3].map(|()| Tensor::randn([1, 1, len, 4], DType::F32, device).unwrap());
        let [q, k, v] = [q.require_grad()?, k.require_grad()?, v.require_grad()?];
        q.attention(&k, &v, AttentionOptions::default())?.sum()?.backward()?;
        // Each query's weights add up to one.
        let total = v.take_grad().unwrap().sum()?.item::<f32>()?;
        assert!((total / (4 * len) as f32 - 1.0).abs() < 1e-4, "{total}");
    }
    Ok(())
}

#[test]
fn sums_over_millions_of_keys_keep_their_digits() -> Result<()> {
    const KEYS: usize = 2_000_000;
    let device = &crate::cpu();
    let q = Tensor::ones([1, 1, 16, 1], DType::F32, device)?;
    let keys = Tensor::rand([1, 1, KEYS, 1], DType::F32, device)?;
    let values = Tensor::rand([1, 1, KEYS, 1], DType::F32, device)?.add(100)?;
    let weights = keys.to_dtype(DType::F64)?.softmax(2)?;
    let want: f64 = weights.mul(&values.to_dtype(DType::F64)?)?.sum()?.item()?;
    for got in q.attention(&keys, &values, AttentionOptions::default())?.to_vec::<f32>()? {
        assert!((f64::from(got) / want - 1.0).abs() < 2e-7, "{got}, not {want}");
    }
    Ok(())
}
