//! Tables of a pool's taps, so that no pixel has to divide to find its own.

use tensor_ir::{Result, Taps, Window};

use super::last_two;
use crate::context::Context;
use crate::tensor::CpuTensor;

/// The taps of each place along one axis.
pub struct Table(CpuTensor);

impl Table {
    fn new(cx: &Context, len: usize, taps: impl Fn(usize) -> Taps + Sync) -> Result<Self> {
        let table = cx.rows::<i64>(&[len, 4], 4, 32, &|first, share| {
            for (place, entry) in (first..).zip(share.as_chunks_mut().0) {
                let Taps { start, step, count, divisor } = taps(place);
                *entry = [start, step, count, divisor].map(|field| field as i64);
            }
            Ok(())
        });
        table.map(Self)
    }

    /// The windows along `axis` of a pool from `input` to `output`.
    pub fn of(
        cx: &Context,
        window: &Window,
        axis: usize,
        [input, output]: [&[usize]; 2],
    ) -> Result<Self> {
        let len = last_two(input)[axis];
        Self::new(cx, last_two(output)[axis], |place| window.taps(axis, len, place))
    }

    /// For each of `len` places of the input, the windows that cover it, which have no dilation.
    pub fn inverse(&self, cx: &Context, len: usize) -> Result<Self> {
        let windows = self.entries();
        Self::new(cx, len, |place| {
            let first =
                windows.partition_point(|[start, _, count, _]| start + count <= place as i64);
            let end = windows.partition_point(|[start, ..]| *start <= place as i64);
            Taps { start: first, step: 1, count: end - first, divisor: 1 }
        })
    }

    /// Each is read with [`taps_of`].
    #[inline(always)]
    pub fn entries(&self) -> &[[i64; 4]] {
        self.0.storage()
    }
}

#[inline(always)]
pub fn taps_of([start, step, count, divisor]: [i64; 4]) -> Taps {
    let [start, step] = [start as usize, step as usize];
    Taps { start, step, count: count as usize, divisor: divisor as usize }
}
