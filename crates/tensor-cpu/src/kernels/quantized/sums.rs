//! Adds the products of unpacked groups and rounded rows to the sums of a panel.
#![allow(
    unsafe_code,
    reason = "vector arithmetic needs instructions that are detected at run time"
)]

use super::formats::{Format, GROUP};
use super::lanes::{Lanes, unrolled};
use super::rounded::Rounded;
use crate::simd::{Simd, prefetch};

/// A group of each row of a panel, as [`Sink`](super::formats::Sink) takes it.
#[derive(Clone, Copy)]
pub struct Unpacked<V: Lanes> {
    integers: [V; 8],
    scales: [V::Floats; 2],
    mins: [V::Floats; 2],
}

impl<V: Lanes> Unpacked<V> {
    /// What the format lacks is filled with a scale, and never used.
    #[inline(always)]
    pub fn new<F: Format>(integers: [V; 8], scales: &[V::Floats], mins: &[V::Floats]) -> Self {
        let mins = if F::HAS_MINS { mins } else { scales };
        let last = F::PARTS - 1;
        Self { integers, scales: [scales[0], scales[last]], mins: [mins[0], mins[last]] }
    }

    /// Adds the products of the group with up to eight rows to their `sums`.
    #[inline(always)]
    pub fn add<F: Format, const N: usize>(&self, x: &[Rounded; N], sums: &mut [V::Floats; N]) {
        let first = V::dots::<F, N, 0>(&self.integers, x);
        let second =
            if const { F::PARTS == 2 } { V::dots::<F, N, 1>(&self.integers, x) } else { first };
        unrolled!(ROW in 0 1 2 3 4 5 6 7 => {
            if const { ROW < N } {
                sums[ROW] = self.add_dots::<F>(sums[ROW], [first[ROW], second[ROW]], &x[ROW]);
            }
        });
    }

    /// `sum` plus the product of the group with `x`, given the [`dots`](Lanes::dots) of its parts.
    #[inline(always)]
    fn add_dots<F: Format>(&self, sum: V::Floats, dots: [V; 2], x: &Rounded) -> V::Floats {
        // SAFETY: there are vectors, so the CPU has their instructions.
        unsafe {
            let mut product = dots[0].unbiased(self.scales[0]);
            if const { F::PARTS == 2 } {
                product = product.add(dots[1].unbiased(self.scales[1]));
            }
            unrolled!(PART in 0 1 => {
                if const { F::HAS_MINS && PART < F::PARTS } {
                    product = product.add_product(self.mins[PART], Simd::splat(x.sum(PART)));
                }
            });
            sum.add_product(product, Simd::splat(x.scale))
        }
    }
}

/// Asks for the next panel while this one is multiplied. A panel's own loads jump between its
/// rows, which the CPU does not follow.
pub struct Ahead {
    at: *const u8,
    /// Two streams, in a half of the panel each, come faster than one.
    half: usize,
    left: usize,
}

impl Ahead {
    #[inline(always)]
    pub fn new(at: *const u8, bytes: usize) -> Self {
        Self { at, half: bytes / 2, left: bytes / 2 }
    }

    /// Asks for the bytes of a group of each lane, in one of so many `turns`.
    #[inline(always)]
    pub fn fetch<F: Format, V: Lanes>(&mut self, turns: usize) {
        let bytes = V::Floats::LANES * F::FORMAT.block_bytes() * GROUP / F::FORMAT.block_len();
        let step = bytes.div_ceil(2 * turns);
        if self.left > 0 {
            for line in 0..step.div_ceil(64) {
                prefetch(self.at.wrapping_add(64 * line));
                prefetch(self.at.wrapping_add(self.half + 64 * line));
            }
            (self.at, self.left) = (self.at.wrapping_add(step), self.left.saturating_sub(step));
        }
    }
}

/// Adds the products of `groups` with a band to the `sums` of its rows. `x` is the band from the
/// first of those groups on.
#[inline(always)]
pub fn add_band<F: Format, V: Lanes>(
    groups: &[Unpacked<V>],
    x: &[Rounded],
    sums: &mut [V::Floats],
    ahead: &mut Ahead,
) {
    let mut done = 0;
    if V::IS_ROOMY {
        add_rows::<F, V, 8>(groups, x, sums, &mut done, ahead);
    }
    if const { V::Floats::LANES > 1 } {
        add_rows::<F, V, 4>(groups, x, sums, &mut done, ahead);
    }
    add_rows::<F, V, 1>(groups, x, sums, &mut done, ahead);
}

/// As [`add_band`], for `N` rows at a time after those that are `done`, while there are so many.
#[inline(always)]
fn add_rows<F: Format, V: Lanes, const N: usize>(
    groups: &[Unpacked<V>],
    x: &[Rounded],
    sums: &mut [V::Floats],
    done: &mut usize,
    ahead: &mut Ahead,
) {
    let height = sums.len();
    assert!(x.len() >= groups.len() * height);
    while let Some(sums) = sums[*done..].first_chunk_mut::<N>() {
        let (mut own, mut at) = (*sums, x[*done..].as_ptr());
        for group in groups {
            ahead.fetch::<F, V>(2);
            // SAFETY: the band has these `N` rows, and `x` has `height` of them for each group.
            group.add::<F, N>(unsafe { &*at.cast() }, &mut own);
            at = at.wrapping_add(height);
        }
        *sums = own;
        *done += N;
    }
}
