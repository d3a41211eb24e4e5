//! Folds over a team: neighbouring threads of one workgroup. All of its threads call these.

use cubecl::prelude::*;

use super::bits::{self, Bits};
use super::float;

/// The value of the thread whose number differs from this one's in the bits `mask`.
#[cube]
pub fn exchange(x: Bits, mask: u32) -> Bits {
    bits::bits(plane_shuffle_xor(x.low, mask), plane_shuffle_xor(x.high, mask))
}

/// The sum over a team of `lanes` threads, which lies in one subgroup.
#[cube]
pub fn sum<T: CubePrimitive + CubeAdd>(value: T, #[comptime] lanes: u32) -> T {
    let mut total = value;
    #[unroll]
    for step in 0..comptime!(lanes.ilog2()) {
        total = total + plane_shuffle_xor(total, comptime!(1u32 << step));
    }
    total
}

#[cube]
pub fn maximum<F: Float>(value: F, #[comptime] lanes: u32) -> F {
    let mut top = value;
    #[unroll]
    for step in 0..comptime!(lanes.ilog2()) {
        top = float::maximum::<F>(top, plane_shuffle_xor(top, comptime!(1u32 << step)));
    }
    top
}

/// The sum or the maximum over a team of `threads`. One of more than a `subgroup` is the whole
/// workgroup, whose subgroups meet in shared memory.
#[cube]
pub fn fold<F: Float>(
    value: F,
    #[comptime] is_maximum: bool,
    #[comptime] threads: u32,
    #[comptime] subgroup: u32,
) -> F {
    let lanes = comptime!(threads.min(subgroup));
    let mut result = if is_maximum { maximum::<F>(value, lanes) } else { sum::<F>(value, lanes) };
    if comptime!(threads > subgroup) {
        let mut partial = Shared::<[F]>::new_slice(comptime!((threads / subgroup) as usize));
        if UNIT_POS_X.is_multiple_of(subgroup) {
            partial[(UNIT_POS_X / subgroup) as usize] = result;
        }
        sync_cube();
        result = partial[0];
        for index in 1..comptime!((threads / subgroup) as usize) {
            let other = partial[index];
            result = if is_maximum { float::maximum::<F>(result, other) } else { result + other };
        }
        // cubecl may give the same memory to the next fold.
        sync_cube();
    }
    result
}
