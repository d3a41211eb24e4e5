//! Tensors made from nothing: constants, ranges and random numbers.

use tensor_ir::{DType, Meta, RandomOp, Result, Scalar};

use crate::compute_type::{ComputeType, with_compute_type};
use crate::context::Context;
use crate::math::Real;
use crate::tensor::CpuTensor;

pub fn full(cx: &Context, value: Scalar, out: &Meta) -> Result<CpuTensor> {
    if value.to_f64().to_bits() == 0 {
        return cx.zeros(out);
    }
    with_compute_type!(out.dtype, C => cx.generate::<C>(out, 1, &|_, block, _| {
        block.fill(C::from_scalar(value));
        Ok(())
    }))
}

pub fn arange(cx: &Context, start: Scalar, step: Scalar, out: &Meta) -> Result<CpuTensor> {
    fn ramp<C: ComputeType>(cx: &Context, start: C, step: C, out: &Meta) -> Result<CpuTensor> {
        cx.generate::<C>(out, 1, &|first, block, _| {
            for (i, value) in (first as i64..).zip(block) {
                *value = start.plus(step.times(C::from_i64(i)));
            }
            Ok(())
        })
    }
    match out.dtype.is_float() {
        true => ramp(cx, start.to_f64(), step.to_f64(), out),
        false => ramp(cx, start.to_i64(), step.to_i64(), out),
    }
}

/// Threefry-2x32 with 20 rounds (Salmon and others, 2011). It needs only 32-bit additions and
/// rotations, so it vectorises and a GPU can give the same bits.
#[inline(always)]
fn threefry(key: u64, counter: u64) -> [u32; 2] {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    let (low, high) = (key as u32, (key >> 32) as u32);
    let keys = [low, high, low ^ high ^ 0x1bd1_1bda];
    let mut a = (counter as u32).wrapping_add(low);
    let mut b = ((counter >> 32) as u32).wrapping_add(high);
    for group in 1..6 {
        for rotation in ROTATIONS[(group - 1) % 2] {
            a = a.wrapping_add(b);
            b = b.rotate_left(rotation) ^ a;
        }
        a = a.wrapping_add(keys[group % 3]);
        b = b.wrapping_add(keys[(group + 1) % 3]).wrapping_add(group as u32);
    }
    [a, b]
}

pub fn random<C: Real>(
    cx: &Context,
    op: RandomOp,
    seed: u64,
    counter: u64,
    out: &Meta,
) -> Result<CpuTensor> {
    // No more bits than the dtype holds, or rounding would give 1.
    let bits = match out.dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        _ => 24,
    };
    let unit = |word: u32, bits: u32| {
        C::from_f32((word >> (32 - bits)) as i32 as f32 / (1 << bits) as f32)
    };
    cx.generate::<C>(out, 16, &|start, block, _| {
        let first = counter.wrapping_add(start as u64);
        cx.isa.vectorize(
            #[inline(always)]
            || {
                for (i, value) in block.iter_mut().enumerate() {
                    let [a, b] = threefry(seed, first.wrapping_add(i as u64));
                    *value = match op {
                        RandomOp::Uniform if out.dtype == DType::F64 => C::from_f64(
                            ((u64::from(a) << 32 | u64::from(b)) >> 11) as f64
                                / (1u64 << 53) as f64,
                        ),
                        RandomOp::Uniform => unit(a, bits),
                        RandomOp::Normal => {
                            let radius =
                                (C::from_f64(-2.0) * (C::ONE - unit(a, 24)).fast_ln()).sqrt();
                            radius * (C::from_f64(std::f64::consts::TAU) * unit(b, 24)).cos()
                        }
                    };
                }
                Ok(())
            },
        )
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn threefry_gives_its_published_known_answers() {
        assert_eq!(super::threefry(0, 0), [0x6b20_0159, 0x99ba_4efe]);
        assert_eq!(super::threefry(u64::MAX, u64::MAX), [0x1cb9_96fc, 0xbb00_2be7]);
    }
}
