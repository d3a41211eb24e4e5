//! Blocks of neighbouring channels or columns, as arrays that stay in vector registers.

use crate::compute_type::ComputeType;

/// The narrowest block.
pub const MIN_LANES: usize = 8;

/// Evaluates `$body` vectorised for `$isa`, with `$lanes` as the width of the blocks for rows of
/// `$width` elements, which is at least [`MIN_LANES`].
macro_rules! with_lanes {
    ($isa:expr, $width:expr, $lanes:ident => $body:expr) => {
        match $width {
            0..16 => with_lanes!(@ $isa, $lanes = 8, $body),
            16..32 => with_lanes!(@ $isa, $lanes = 16, $body),
            _ => with_lanes!(@ $isa, $lanes = 32, $body),
        }
    };
    (@ $isa:expr, $lanes:ident = $count:literal, $body:expr) => {{
        const $lanes: usize = $count;
        $isa.vectorize(
            #[inline(always)]
            || $body,
        )
    }};
}
pub(crate) use with_lanes;

/// Where each block of a row starts. The last overlaps the one before it, so that none is partial.
#[inline(always)]
pub fn block_starts<const N: usize>(width: usize) -> impl Iterator<Item = usize> {
    (0..width.div_ceil(N)).map(move |block| (block * N).min(width - N))
}

#[inline(always)]
pub fn lanes<T, const N: usize>(values: &[T], start: usize) -> &[T; N] {
    &values[start..start + N].as_chunks().0[0]
}

#[inline(always)]
pub fn lanes_mut<T, const N: usize>(values: &mut [T], start: usize) -> &mut [T; N] {
    &mut values[start..start + N].as_chunks_mut().0[0]
}

/// `map` of each lane's number. Unlike `array::from_fn`, it is always inlined.
#[inline(always)]
pub fn from_lanes<T: ComputeType, const N: usize>(map: impl Fn(usize) -> T) -> [T; N] {
    let mut values = [T::ZERO; N];
    each_lane::<N>(
        #[inline(always)]
        |i| values[i] = map(i),
    );
    values
}

/// Calls `visit` with each lane's number. With one loop over 32 lanes and not two, the compiler
/// keeps the arrays in memory, and a max pool takes twice as long.
#[inline(always)]
pub fn each_lane<const N: usize>(mut visit: impl FnMut(usize)) {
    for lane in 0..N.min(16) {
        visit(lane);
    }
    for lane in N.min(16)..N {
        visit(lane);
    }
}
