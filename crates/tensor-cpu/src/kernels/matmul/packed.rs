//! Right sides that are packed once for all tasks, and kept for later ops if they are weights.

use std::ops::Range;

use tensor_ir::{DType, Result};

use super::ahead::Ahead;
use super::blocked::{Block, Format};
use super::{Matrix, MatrixMut};
use crate::buffer::{Buffer, Kept, Lookup, PackingKey};
use crate::context::Context;
use crate::simd::MAX_LANES;
use crate::tensor::CpuTensor;

/// Before each block, a line whose first word says whether it has the [`Format`] of the rest.
const HEADER: usize = MAX_LANES;

/// Matrices of one size, each as its blocks.
pub struct Packed {
    format: Format,
    dims: [usize; 2],
    /// The words of a block, how many blocks a matrix has, and how many all have.
    pitch: usize,
    blocks: usize,
    len: usize,
    memory: Memory,
}

enum Memory {
    Own(Buffer),
    Kept(Kept),
}

impl Packed {
    /// Packs `count` matrices of `dims`, which `arrange` makes of `weight` as contiguous `f32`.
    /// `variant` tells apart the ways in which a caller arranges one view.
    pub fn new(
        cx: &Context,
        format: Format,
        weight: &CpuTensor,
        variant: u8,
        [count, depth, width]: [usize; 3],
        arrange: impl FnOnce() -> Result<CpuTensor>,
    ) -> Result<Self> {
        let rows = Vec::from_iter(format.blocks(depth));
        let pitch = HEADER + format.room([rows[0].len(), width]);
        let with = |memory| Self {
            format,
            dims: [depth, width],
            pitch,
            blocks: rows.len(),
            len: count * rows.len(),
            memory,
        };
        let key = PackingKey::new(weight, (format, variant));
        let lookup = cx.packings.find(&weight.buffer, &key);
        if let Lookup::Found(kept) = lookup {
            return Ok(with(Memory::Kept(kept)));
        }

        let matrices = arrange()?;
        let mut buffer = cx.buffer(pitch.saturating_mul(count * rows.len()), DType::F32)?;
        cx.share(buffer.as_mut::<f32>(), pitch, pitch, &|first, blocks| {
            for (index, words) in (first..).zip(blocks.chunks_mut(pitch)) {
                let (matrix, rows) = (index / rows.len(), &rows[index % rows.len()]);
                let start = (matrix * depth + rows.start) * width;
                let b =
                    Matrix::at(matrices.elements::<f32>(), start, [rows.len(), width], [width, 1]);
                let (header, room) = words.split_at_mut(HEADER);
                header[0] = f32::from(Block::pack(cx.isa, format, b, room).format() == format);
            }
            Ok(())
        })?;
        drop(matrices);
        // A weight that is being trained changes before its second use.
        if let Lookup::SeenBefore = lookup {
            cx.packings.keep(&weight.buffer, &key, buffer.bytes());
        }
        Ok(with(Memory::Own(buffer)))
    }

    /// Block `number`, which counts through all matrices.
    fn block(&self, number: usize) -> Option<Block<'_>> {
        let words: &[f32] = bytemuck::cast_slice(match &self.memory {
            Memory::Own(buffer) => buffer.bytes(),
            Memory::Kept(kept) => kept.bytes(),
        });
        let words = words
            .get(number * self.pitch..(number + 1) * self.pitch)
            .filter(|_| number < self.len)?;
        let format = if words[0] == 1.0 { self.format } else { Format::Floats };
        let rows = self.format.blocks(self.dims[0]).nth(number % self.blocks)?;
        Some(Block::packed(format, &words[HEADER..], [rows.len(), self.dims[1]]))
    }

    /// Sets `out` to `a` times block `index` of matrix number `matrix`, from `column`. It adds to `out`
    /// from the second block on. If `is_last`, the next block is wanted after this call.
    pub fn multiply(
        &self,
        cx: &Context,
        a: Matrix<f32>,
        [matrix, index]: [usize; 2],
        column: usize,
        out: &mut MatrixMut<f32>,
        is_last: bool,
    ) -> Result<()> {
        let number = matrix * self.blocks + index;
        let next = self.block(number + 1).filter(|_| is_last);
        let ahead = next.map_or(Ahead::NONE, |next| next.ahead(column..column + out.columns()));
        let block = self.block(number).expect("the caller has one of `blocks`");
        block.multiply(cx, a, column, out, index > 0, ahead)
    }

    /// The number and the rows of each block of a matrix.
    pub fn blocks(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.format.blocks(self.dims[0]).enumerate()
    }
}
