//! Random sequences of ops give the same on the GPU and on the CPU. Tensors are shared, dropped and
//! read at random, so that ops fuse and reuse buffers in every way.

use fastrand::Rng;
use teletensor::{DType, Device, GpuOptions, Result, Tensor};

use crate::{cpu, gpu};

/// Makes a square tensor from two.
type Step = fn(Tensor, &Tensor) -> Result<Tensor>;

/// On small integers these are exact in any dtype, and keep the numbers small.
const EXACT: &[Step] = &[
    |a, b| (a + b)?.remainder(7),
    |a, b| (a * b + b)?.remainder(11),
    |a, b| a.maximum(b)?.minimum(9),
    |a, b| a.lt(b)?.where_cond(&a, &b.t()?),
    |a, _| a.gt(3)?.to_dtype(a.dtype()),
    |a, _| a.to_dtype(DType::I64)?.cumsum(0)?.remainder(13)?.to_dtype(a.dtype()),
    |a, _| a.t(),
    |a, b| a.narrow(0, 1, 1)?.expand(b.shape()),
    |a, b| (a.max_dim(1, true)? + b)?.remainder(5),
    |a, _| Ok(a.sort(1, true)?.0),
    |a, b| b.gather(1, &a.sort(0, false)?.1),
    |a, b| b.index_select(0, &a.argmax(1, false)?),
    |a, b| a.scatter_add(0, &b.sort(1, true)?.1, b)?.remainder(7),
    |a, b| a.remainder(3)?.matmul(&b.remainder(2)?)?.remainder(7),
    |a, b| {
        (a.narrow(0, 0, 1)?.remainder(3)?.matmul(&b.remainder(2)?.t()?)? + b.narrow(0, 1, 1)? + a)?
            .remainder(7)
    },
    |a, b| Tensor::cat(&[a.narrow(1, 2, a.shape()[1] - 2)?, b.narrow(1, 0, 2)?], 1),
    |mut a, b| a.slice_assign_([1, 0], &b.narrow(0, 0, 2)?).map(|()| a),
    |mut a, b| a.add_(b).and_then(|()| a.remainder(9)),
    |a, _| a.full_like(2),
];

/// These keep numbers near 1, and never magnify an error much.
const SMOOTH: &[Step] = &[
    |a, b| (a + b)? * 0.5,
    |a, b| (a * b)?.tanh(),
    |a, b| a.sin()? - b.sigmoid()?,
    |a, _| a.gelu()?.erf(),
    |a, b| a.silu()? / (b.abs()? + 1)?,
    |a, _| (a.square()? + 1)?.log()?.cos(),
    |a, _| a.t(),
    |a, _| a.softmax(0),
    |a, b| a.rms_norm(&b.select(0, 1)?.tanh()?, 1.0),
    |a, b| (&a - b.mean_dim(1, true)?)? * 0.5,
    |a, b| a.matmul(b)? / a.shape()[0],
    |a, b| {
        let heads = |x: &Tensor| x.unsqueeze(0)?.unsqueeze(0);
        heads(&a)?
            .attention(&heads(b)?, &heads(&a)?, teletensor::AttentionOptions::default().causal())?
            .reshape(a.shape())
    },
];

/// All that a sequence reads.
fn run(seed: u64, steps: &[Step], dtype: DType, device: &Device) -> Result<Vec<f32>> {
    let mut random = Rng::with_seed(seed);
    let side = random.choice([3, 4, 8, 17, 68]).unwrap();
    let mut fresh = || {
        let values = (0..side * side).map(|_| {
            if steps.len() == EXACT.len() {
                random.u8(..7).into()
            } else {
                2.0 * random.f32() - 1.0
            }
        });
        Tensor::from_vec(values.collect(), [side, side], device)?.to_dtype(dtype)
    };
    let (mut pool, mut read) = (vec![fresh()?, fresh()?, fresh()?], Vec::new());
    for _ in 0..30 {
        let at = random.usize(..pool.len());
        let a =
            if pool.len() > 3 && random.bool() { pool.swap_remove(at) } else { pool[at].clone() };
        let made = random.choice(steps).unwrap()(a, &pool[random.usize(..pool.len())])?;
        pool.push(made);
        if random.u8(..8) == 0 {
            read.extend(pool[random.usize(..pool.len())].to_dtype(DType::F32)?.to_vec::<f32>()?);
        }
    }
    read.extend(Tensor::cat(&pool, 0)?.to_dtype(DType::F32)?.to_vec::<f32>()?);
    Ok(read)
}

fn compare(steps: &[Step], dtypes: &[DType], tolerance: f32) {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    for (seed, dtype) in (0..16).zip(dtypes.iter().cycle()) {
        let [got, want] = [&device, &cpu()].map(|device| run(seed, steps, *dtype, device).unwrap());
        let wrong = got
            .iter()
            .zip(&want)
            .position(|(got, want)| (got - want).abs() > tolerance || got.is_nan());
        assert!(
            got.len() == want.len() && wrong.is_none(),
            "seed {seed} on {dtype} differs at {wrong:?}"
        );
        assert_eq!(device.memory().unwrap().used, 0);
    }
}

#[test]
fn sequences_of_exact_ops_are_equal() {
    compare(
        EXACT,
        &[
            DType::F32,
            DType::I32,
            DType::F32,
            DType::U8,
            DType::I64,
            DType::BF16,
            DType::F16,
            DType::U32,
        ],
        0.0,
    );
}

#[test]
fn sequences_of_smooth_ops_are_close() {
    compare(SMOOTH, &[DType::F32], 1e-4);
}
