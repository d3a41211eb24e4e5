//! The random numbers that the CPU draws.

use std::f64::consts::TAU;

use cubecl::prelude::*;
use tensor_ir::{DType, RandomOp};

use super::bits::{self, Bits};
use super::float::{bits_of, one, real};
use super::functions;

const ROTATIONS: [u32; 8] = [13, 15, 26, 6, 17, 29, 16, 24];

/// Threefry-2x32 with 20 rounds.
#[cube]
fn threefry(seed: Bits, counter: Bits) -> Bits {
    let mut keys = Sequence::<u32>::new();
    keys.push(seed.low);
    keys.push(seed.high);
    keys.push(seed.low ^ seed.high ^ 0x1bd1_1bda);
    let mut first = counter.low + seed.low;
    let mut second = counter.high + seed.high;
    #[unroll]
    for round in 0..20usize {
        let rotation = comptime!(ROTATIONS[round % 8]);
        first += second;
        second = ((second << rotation) | (second >> comptime!(32 - rotation))) ^ first;
        if comptime!(round % 4 == 3) {
            let group = comptime!(round / 4 + 1);
            first += keys[comptime!(group % 3)];
            second += keys[comptime!((group + 1) % 3)] + comptime!(group as u32);
        }
    }
    bits::bits(first, second)
}

/// The top `count` bits of a word, as a fraction.
#[cube]
fn fraction<F: Float>(word: u32, #[comptime] count: u32) -> F {
    F::cast_from(word >> comptime!(32 - count)) * real::<F>(comptime!(0.5f64.powi(count as i32)))
}

#[cube]
fn normal<F: Float>(block: Bits) -> Bits {
    let squared = real::<F>(comptime!(-2.0))
        * functions::log::<F>(one::<F>() - fraction::<F>(block.low, 24u32));
    bits_of::<F>(
        squared.sqrt() * functions::cos::<F>(real::<F>(TAU) * fraction::<F>(block.high, 24u32)),
    )
}

#[cube]
pub fn draw(seed: Bits, counter: Bits, #[comptime] op: RandomOp, #[comptime] dtype: DType) -> Bits {
    let block = threefry(seed, counter);
    let is_wide = comptime!(dtype == DType::F64);
    match op {
        RandomOp::Normal => {
            if comptime!(is_wide) {
                normal::<f64>(block)
            } else {
                normal::<f32>(block)
            }
        }
        RandomOp::Uniform => {
            if comptime!(is_wide) {
                let rest =
                    fraction::<f64>(block.high, 21u32) * real::<f64>(comptime!(0.5f64.powi(32)));
                bits_of::<f64>(fraction::<f64>(block.low, 32u32) + rest)
            } else {
                // No more bits than the dtype holds, or rounding would give 1.
                let count = comptime!(match dtype {
                    DType::BF16 => 8u32,
                    DType::F16 => 11,
                    _ => 24,
                });
                bits_of::<f32>(fraction::<f32>(block.low, count))
            }
        }
    }
}
