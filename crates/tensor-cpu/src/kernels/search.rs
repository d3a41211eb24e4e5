//! Finding the true elements of a mask, and places in sorted rows.

use tensor_ir::{DType, Meta, Result};

use super::{copy, elementwise};
use crate::compute_type::ComputeType;
use crate::context::{BLOCK, Context};
use crate::tensor::CpuTensor;

pub fn nonzero(cx: &Context, x: &CpuTensor, out: &Meta) -> Result<CpuTensor> {
    let (dims, total) = (x.dims(), x.layout.numel());
    let mut buffer = cx.buffer(out.shape.numel(), DType::I64)?;
    cx.slices(buffer.as_mut::<i64>(), |_, part| part.fill(-1))?;
    let mut rows = buffer.as_mut::<i64>().chunks_exact_mut(dims.len());
    let (mask, mut spare) = (x.reader(), Vec::new());
    'scan: for start in (0..total).step_by(BLOCK) {
        cx.stop.check()?;
        let block = mask.slice::<i64>(start, BLOCK.min(total - start), &mut spare);
        for (mut place, _) in (start..).zip(block).filter(|(_, value)| **value != 0) {
            let Some(row) = rows.next() else { break 'scan };
            for dim in (1..dims.len()).rev() {
                row[dim] = (place % dims[dim]) as i64;
                place /= dims[dim];
            }
            row[0] = place as i64;
        }
    }
    Ok(CpuTensor::new(buffer, &out.shape, DType::I64))
}

/// It probes the same elements as the decomposition, so both agree even on a row that is not sorted.
pub fn search_sorted<C: ComputeType>(
    cx: &Context,
    sorted: &CpuTensor,
    values: &CpuTensor,
    right: bool,
    out: &Meta,
) -> Result<CpuTensor> {
    let last = sorted.dims().len() - 1;
    let len = sorted.dims()[last];
    if len == 0 {
        return cx.zeros(out);
    }
    let per_row = if last == 0 { out.shape.numel() } else { out.shape[last] };
    let sorted = copy::contiguous(cx, &elementwise::cast(cx, sorted, C::DTYPE)?)?;
    let rows = &sorted.storage::<C>()[sorted.layout.offset..];
    let is_before = |probed: C, value: C| {
        if right {
            probed <= value || value.is_unordered()
        } else {
            probed < value || (value.is_unordered() && !probed.is_unordered())
        }
    };
    let (values, bits) = (values.reader(), len.ilog2() + 1);
    cx.generate::<i64>(out, 8 * bits as usize, &|start, places, _| {
        let mut spare = Vec::new();
        let values = values.slice::<C>(start, places.len(), &mut spare);
        for ((at, place), value) in (start..).zip(places).zip(values) {
            let row = &rows[at / per_row * len..][..len];
            let mut found = 0;
            for bit in (0..bits).rev() {
                let next = len.min(found + (1 << bit));
                found = if is_before(row[next - 1], *value) { next } else { found };
            }
            *place = found as i64;
        }
        Ok(())
    })
}
