//! Caches, experts and optimizer steps, by kernels and by decompositions.

use teletensor::nn::{Adam, AdamW, Optimizer, Parameter, Sgd};
use teletensor::{AttentionOptions, CpuOptions, DType, Device, ErrorKind, Result, Tensor};

use crate::assert_fails;

/// The CPU with its kernels, and with only the core ops.
fn both_forms(options: CpuOptions) -> [Device; 2] {
    let backend = || options.clone().threads(2).build();
    [Device::from_backend("cpu", backend()), Device::from_backend("core", backend().core_only())]
}

fn largest_difference(a: &Tensor, b: &Tensor) -> Result<f32> {
    a.sub(b)?.abs()?.max()?.item()
}

#[test]
fn decoding_through_a_paged_cache_copies_nothing_and_matches_one_pass() -> Result<()> {
    for device in both_forms(CpuOptions::default()) {
        device.manual_seed(1);
        let random = |heads| Tensor::randn([2, heads, 11, 8], DType::F32, &device);
        let (q, k, v) = (random(4)?, random(2)?, random(2)?);
        let options = AttentionOptions::default().window(6).softcap(2.0);
        let whole = q.attention(&k, &v, options)?;

        let table = Tensor::from_vec(vec![6, 1, 4, 0, 5, 2], [2, 3], &device)?;
        let mut keys = Tensor::full([7, 2, 4, 8], f32::NAN, DType::F32, &device)?;
        let mut values = keys.full_like(f32::NAN)?;
        for (start, len) in [(0, 5), (5, 1), (6, 4), (10, 1)] {
            let position = Tensor::full([2], start, DType::I32, &device)?;
            keys.cache_write_(&position, &k.narrow(2, start, len)?, Some(&table))?;
            values.cache_write_(&position, &v.narrow(2, start, len)?, Some(&table))?;
            let options = options.causal_from(&position).block_table(&table);
            let part = q.narrow(2, start, len)?.attention(&keys, &values, options)?;
            assert!(largest_difference(&part, &whole.narrow(2, start, len)?)? < 1e-5, "{device}");
        }
        assert_eq!(device.stats()?.copies, 0, "{device}");
    }
    Ok(())
}

#[test]
fn nan_past_the_last_query_reaches_no_gradient() -> Result<()> {
    for device in both_forms(CpuOptions::default()) {
        let q = Tensor::ones([1, 1, 1, 1], DType::F32, &device)?.require_grad()?;
        let cache = Tensor::from_vec(vec![3f32, 3., f32::NAN], [1, 1, 3, 1], &device)?;
        let (k, v) = (cache.require_grad()?, cache.require_grad()?);
        let position = Tensor::ones([], DType::I64, &device)?;
        let options = AttentionOptions::default().causal_from(&position).softcap(5.0);
        q.attention(&k, &v, options)?.sum()?.backward()?;
        assert_eq!(q.grad().unwrap().to_vec::<f32>()?, [0.0]);
        assert_eq!(k.grad().unwrap().to_vec::<f32>()?, [0.0; 3]);
        assert_eq!(v.grad().unwrap().to_vec::<f32>()?, [0.5, 0.5, 0.0]);
    }
    Ok(())
}

#[test]
fn the_attention_kernel_reads_a_paged_half_precision_cache_where_it_lies() -> Result<()> {
    // A gathered copy of these 65,536 keys would take 8 MiB.
    let device = Device::cpu_with(&CpuOptions::default().threads(2).memory_limit(4 << 20));
    let cache = Tensor::ones([1, 1, 1024, 64], DType::F16, &device)?;
    let table = Tensor::zeros([1, 64], DType::I32, &device)?;
    let q = Tensor::ones([1, 1, 1, 64], DType::F32, &device)?;
    let out = q.attention(&cache, &cache, AttentionOptions::default().block_table(&table))?;
    assert_eq!(out.to_vec::<f32>()?, [1.0; 64]);
    Ok(())
}

#[test]
fn experts_take_no_matrix_for_each_token() -> Result<()> {
    // That would be 32 MiB.
    for device in both_forms(CpuOptions::default().memory_limit(16 << 20)) {
        let ones = |shape: [usize; 3]| Tensor::ones(shape, DType::F32, &device)?.require_grad();
        let (x, weights) = (ones([512, 1, 128])?, ones([4, 128, 128])?);
        let index = Tensor::arange(0, 512, 1, DType::I64, &device)?.minimum(3)?.unsqueeze(1)?;
        let out = x.expert_matmul(&weights.t()?, &index)?;
        assert_eq!(out.min()?.item::<f32>()?, 128.0);
        out.sum()?.backward()?;
        let gradient = weights.grad().unwrap().min_dim([1, 2], false)?;
        assert_eq!(gradient.to_vec::<f32>()?, [1.0, 1.0, 1.0, 509.0]);
    }
    Ok(())
}

#[test]
fn optimizers_step_in_place_and_alike_in_both_forms() -> Result<()> {
    type Make = fn([(String, Parameter); 1]) -> Result<Box<dyn Optimizer>>;
    let optimizers: [Make; 4] = [
        |all| Ok(Box::new(Sgd::new(all, 0.1, 0.0)?)),
        |all| Ok(Box::new(Sgd::new(all, 0.1, 0.9)?.with_weight_decay(0.1)?)),
        |all| Ok(Box::new(Adam::new(all, 0.1)?.with_weight_decay(0.1)?)),
        |all| Ok(Box::new(AdamW::new(all, 0.1)?)),
    ];
    let train = |make: Make, dtype: DType, device: &Device| {
        let weight = Parameter::new(&Tensor::arange(-4, 5, 1, dtype, device)?)?;
        let mut optimizer = make([("weight".into(), weight.clone())])?;
        for _ in 0..3 {
            weight.value().square()?.sum()?.backward()?;
            optimizer.step()?;
        }
        weight.value().to_dtype(DType::F32)?.to_vec::<f32>()
    };
    let [kernels, core] = both_forms(CpuOptions::default());
    for make in optimizers {
        for dtype in [DType::F32, DType::BF16] {
            let trained = train(make, dtype, &kernels)?;
            assert!(trained[8] < 3.8, "{trained:?}");
            assert_eq!(trained, train(make, dtype, &core)?);
        }
    }
    assert_eq!(kernels.stats()?.copies, 0);
    Ok(())
}

#[test]
fn misuse_is_refused_at_the_call_and_leaves_the_cache_as_it_was() -> Result<()> {
    for device in both_forms(CpuOptions::default()) {
        let ones = |shape: &[usize], dtype| Tensor::ones(shape, dtype, &device);
        let x = ones(&[2, 1, 3, 4], DType::F32)?;
        let (one, three) = (ones(&[], DType::I64)?, ones(&[3], DType::I64)?);
        let refused = |result, words| assert_fails(result, ErrorKind::InvalidUse, words);
        let attend = |options| x.attention(&x, &x, options).map(drop);
        let plain = AttentionOptions::default();
        refused(attend(plain.window(0)), "the window is empty");
        refused(attend(plain.softcap(0.0)), "the soft cap is 0");
        refused(attend(plain.causal_from(&three)), "one for each of 2 sequences");
        refused(attend(plain.block_table(&three)), "the block table is not [2, blocks]");
        refused(x.expert_matmul(&x, &three).map(drop), "[experts, in, out]");

        let mut cache = ones(&[2, 1, 2, 4], DType::F32)?;
        refused(cache.cache_write_(&one, &x, None), "3 tokens do not fit a cache of 2");
        let elsewhere = Tensor::zeros([2, 1, 1, 4], DType::F32, &crate::cpu())?;
        refused(cache.cache_write_(&one, &elsewhere, None), "move one with to_device");
        assert_eq!(cache.shape(), [2, 1, 2, 4]);
        assert_eq!(cache.to_vec::<f32>()?, [1.0; 16]);
    }
    Ok(())
}
