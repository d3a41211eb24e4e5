//! A softmax whose scores come a block at a time, and the sums that its weights go into.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};
use tensor_ir::{DType, Result};

use super::tile::{Lanes, QUERIES};
use crate::buffer::Buffer;
use crate::context::Context;
use crate::kernels::matmul::{Matrix, MatrixMut};
use crate::math::Real;
use crate::simd::{Isa, MAX_LANES, Simd, with_simd};

/// How far a score may be above its query's shift. So shifts seldom change, nor the sums with them.
const SLACK: f64 = 3.0;
/// How many blocks are added up in the compute type.
const BLOCKS: usize = 8;

pub struct Softmax<C> {
    /// What is subtracted from each query's scores: about the largest so far.
    pub shifts: Lanes<C>,
    /// The sum of `exp(score - shift)`.
    sums: Lanes<f64>,
}

impl<C: Real> Softmax<C> {
    pub fn new() -> Self {
        Self { shifts: [C::LEAST; QUERIES], sums: [0.0; QUERIES] }
    }

    /// Replaces each of `scores` with `exp(score - shift)`. If the shifts have grown, it gives what the
    /// results of earlier blocks have to be multiplied by.
    pub fn update(&mut self, isa: Isa, scores: &mut [C], lanes: usize) -> Option<Lanes<f64>> {
        const WIDE: usize = 2 * MAX_LANES;
        let mut largest = self.shifts;
        raise(isa, &mut largest[..lanes], scores);
        let is_past = |(new, old): (&C, &C)| *new > *old + C::from_f64(SLACK);
        let has_grown =
            largest.iter().zip(&self.shifts).fold(false, |any, both| any | is_past(both));
        let kept = has_grown.then(|| {
            let kept = ratios(isa, &self.shifts, &largest).map(C::into_f64);
            self.sums.iter_mut().zip(kept).for_each(|(sum, kept)| *sum *= kept);
            self.shifts = largest;
            kept
        });
        for first in (0..lanes).step_by(WIDE) {
            isa.vectorize(
                #[inline(always)]
                || match (isa.has_fma(), first + MAX_LANES < lanes) {
                    (true, true) => self.weigh::<true, WIDE>(scores, lanes, first),
                    (true, false) => self.weigh::<true, MAX_LANES>(scores, lanes, first),
                    (false, true) => self.weigh::<false, WIDE>(scores, lanes, first),
                    (false, false) => self.weigh::<false, MAX_LANES>(scores, lanes, first),
                },
            );
        }
        kept
    }

    /// The rest of [`update`](Self::update), for `N` lanes from `first`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the lanes in registers")]
    fn weigh<const FMA: bool, const N: usize>(
        &mut self,
        scores: &mut [C],
        lanes: usize,
        first: usize,
    ) {
        let mut shifts = [C::ZERO; N];
        for (own, &shift) in shifts.iter_mut().zip(&self.shifts[first..][..N]) {
            *own = if shift == C::LEAST { C::ZERO } else { shift };
        }
        let mut sums = [C::ZERO; N];
        for row in scores.chunks_exact_mut(lanes) {
            let row = &mut row[first..][..N];
            for i in 0..N {
                row[i] = (row[i] - shifts[i]).exp_of_small::<FMA>();
                sums[i] = sums[i] + row[i];
            }
        }
        let totals = &mut self.sums[first..][..N];
        for i in 0..N {
            totals[i] += sums[i].into_f64();
        }
    }

    /// One over each sum, or zero for a query that sees no key.
    pub fn reciprocals(&self) -> Lanes<f64> {
        self.sums.map(|sum| if sum == 0.0 { 0.0 } else { sum.recip() })
    }
}

/// What turns weights for the `old` shifts into those for the `new`.
pub fn ratios<C: Real>(isa: Isa, old: &[C], new: &Lanes<C>) -> Lanes<C> {
    let mut ratios = [C::ZERO; QUERIES];
    isa.vectorize(
        #[inline(always)]
        || {
            for ((ratio, &old), &new) in ratios.iter_mut().zip(old).zip(new) {
                *ratio = if old == C::LEAST { old } else { old - new }.exp_of_small::<false>();
            }
        },
    );
    ratios
}

/// Raises each of `largest` to its lane's scores. A NaN is left out, and reaches the result through its
/// own `exp`.
fn raise<C: Real>(isa: Isa, largest: &mut [C], scores: &[C]) {
    let lanes = largest.len();
    if C::DTYPE != DType::F32 {
        for row in scores.chunks(lanes) {
            largest.iter_mut().zip(row).for_each(|(most, score)| *most = most.max(*score));
        }
        return;
    }
    assert!(lanes.is_multiple_of(MAX_LANES));
    let (largest, scores) = (cast_slice_mut::<C, f32>(largest), cast_slice::<C, f32>(scores));
    // SAFETY: `with_simd` gives a vector type that this CPU has, and each row has whole vectors.
    unsafe {
        with_simd!(isa, S => for first in (0..lanes).step_by(S::LANES) {
            // Each waits only for every fourth row.
            let mut most = [S::load(largest.as_ptr().add(first)); 4];
            for row in scores.chunks_exact(lanes) {
                most = [most[1], most[2], most[3], most[0].max(S::load(row.as_ptr().add(first)))];
            }
            most[0].max(most[1]).max(most[2].max(most[3])).store(largest.as_mut_ptr().add(first));
        });
    }
}

/// Long sums as `[size, lanes]`: the latest few blocks in the compute type, and the rest in `f64`.
pub struct Sums<C> {
    totals: Buffer,
    latest: Buffer,
    blocks: usize,
    lanes: usize,
    compute_type: PhantomData<C>,
}

impl<C: Real> Sums<C> {
    pub fn new(cx: &Context, size: usize, lanes: usize) -> Result<Self> {
        let mut totals = cx.buffer(size * lanes, DType::F64)?;
        totals.as_mut::<f64>().fill(0.0);
        let latest = cx.buffer(size * lanes, C::DTYPE)?;
        Ok(Self { totals, latest, blocks: 0, lanes, compute_type: PhantomData })
    }

    /// Calls `block(sums, add)`, which sets `sums` to its terms, or if `add`, adds those.
    pub fn add(
        &mut self,
        isa: Isa,
        block: impl FnOnce(&mut [C], bool) -> Result<()>,
    ) -> Result<()> {
        if self.blocks == BLOCKS {
            self.scale(isa, &[1.0; QUERIES]);
        }
        self.blocks += 1;
        block(self.latest.as_mut(), self.blocks > 1)
    }

    /// Multiplies each lane by its factor.
    pub fn scale(&mut self, isa: Isa, factors: &Lanes<f64>) {
        // A block follows each call, so without one there has been none, and all are zero.
        if std::mem::take(&mut self.blocks) == 0 {
            return;
        }
        let totals = self.totals.as_mut::<f64>().chunks_exact_mut(self.lanes);
        let latest = self.latest.as_mut::<C>().chunks_exact(self.lanes);
        isa.vectorize(
            #[inline(always)]
            || {
                for (totals, latest) in totals.zip(latest) {
                    for ((total, term), factor) in totals.iter_mut().zip(latest).zip(factors) {
                        *total = (*total + term.into_f64()) * factor;
                    }
                }
            },
        );
    }

    /// Sets each row of `out` to a lane times its factor.
    pub fn finish(mut self, isa: Isa, factors: &Lanes<f64>, out: &mut MatrixMut<C>) {
        self.scale(isa, factors);
        let (rounded, totals) = (self.latest.as_mut::<C>(), self.totals.as_mut::<f64>());
        isa.vectorize(
            #[inline(always)]
            || {
                for (value, total) in rounded.iter_mut().zip(totals) {
                    *value = C::from_f64(*total);
                }
            },
        );
        Matrix::new(rounded, [out.columns(), out.rows()], [self.lanes, 1]).transpose_to(isa, out);
    }
}
