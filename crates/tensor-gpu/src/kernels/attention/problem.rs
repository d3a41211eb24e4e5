//! What all attention kernels share: their arguments, and which keys a row sees with what score.

use cubecl::prelude::*;
use tensor_ir::{AttentionParams, DType, Result};

use crate::context::Context;
use crate::cube::bits::Bits;
use crate::cube::dtype::encode;
use crate::cube::float::{self, infinity};
use crate::cube::functions;
use crate::cube::operand::Operand;
use crate::kernels::slots::{self, Slots, SlotsArguments};
use crate::launch::{Binding, arguments};
use crate::view::View;

/// One attention, with its output or the gradient of that.
pub struct Attention {
    pub q: View,
    pub k: View,
    pub v: View,
    pub out: View,
    pub params: AttentionParams,
    pub batch: usize,
    pub heads: usize,
    pub queries: usize,
    /// The keys that a sequence has room for.
    pub keys: usize,
    pub arguments: ProblemArguments,
}

arguments! {
    ProblemArguments as Problem, ProblemExpand {
        q: Binding => Operand,
        k: Binding => Operand,
        v: Binding => Operand,
        mask: Option<Binding> => Operand,
        slots: SlotsArguments => Slots,
        scale: u64 => Bits,
        /// One, or none.
        softcap: Vec<u64> => Sequence<Bits>,
        causal: bool => u32,
        keys: usize => u32,
        window: usize => u32,
        key_heads: usize => u32,
        /// The heads that share each key head.
        group: usize => u32,
    }
}

impl Attention {
    /// Errors name `op`.
    pub fn new(
        cx: &mut Context,
        op: &'static str,
        [q, k, v]: [&View; 3],
        rest: &[View],
        params: &AttentionParams,
        out: View,
    ) -> Result<Self> {
        let [batch, heads, queries] = [0, 1, 2].map(|dim| q.dims()[dim]);
        let [mask, position, table] = params.optional(rest);
        let keys = slots::capacity(k, table);
        // Only the rows of a mask are numbered, so its broadcast keys may be any number.
        let rows_of = |mask: &View| {
            let mask = mask.expand(&[batch, heads, queries, keys]);
            mask.place().and_then(|_| mask.narrow(3, 0, keys.min(1)).input(1))
        };
        let arguments = ProblemArguments {
            q: q.quads(2)?,
            k: k.quads(2)?,
            v: v.quads(2)?,
            mask: mask.map(rows_of).transpose()?,
            slots: SlotsArguments::new(cx, op, k, [position, table], [batch, queries])?,
            scale: encode(params.scale, q.dtype),
            softcap: params.softcap.iter().map(|cap| encode(*cap, q.dtype)).collect(),
            causal: params.causal,
            keys,
            window: params.window.unwrap_or(usize::MAX).min(keys.max(queries)),
            key_heads: k.dims()[1],
            group: heads / k.dims()[1],
        };
        let (q, k, v) = (q.clone(), k.clone(), v.clone());
        Ok(Self { q, k, v, out, params: *params, batch, heads, queries, keys, arguments })
    }

    /// The rows of each key head of each sequence.
    pub fn rows(&self) -> usize {
        self.arguments.group * self.queries
    }

    /// The most keys that the queries of so many neighbouring `rows` see.
    pub fn keys_seen(&self, rows: usize) -> usize {
        let most =
            if self.params.causal && !self.params.positioned { self.queries } else { self.keys };
        most.min(self.keys).min(self.arguments.window + rows)
    }

    /// In multiply-adds, at the most.
    pub fn work(&self) -> u64 {
        let sizes = [
            self.batch,
            self.heads,
            self.queries,
            self.keys_seen(1),
            self.q.dims()[3] + self.v.dims()[3],
        ];
        sizes.into_iter().fold(1, |work, size| work.saturating_mul(size as u64))
    }
}

/// One query of one head.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Row {
    /// Among the heads of all sequences.
    pub head: u32,
    pub query: u32,
    /// It sees the keys from `first` up to `end`, and of those only the ones that the mask allows.
    pub first: u32,
    pub end: u32,
}

crate::cube::copied_by_value!(RowExpand);

#[cube]
impl Problem {
    pub fn rows(&self) -> u32 {
        self.group * self.q.size(0usize)
    }

    /// Row `index` of `key_head`, which counts through all sequences. Past the last row, that stands in.
    pub fn row(&self, key_head: u32, position: u32, index: u32) -> Row {
        let index = min(index, self.rows() - 1);
        let query = index / self.group;
        let end = select(self.causal == 1, position + query + 1, self.keys);
        let head = key_head * self.group + index % self.group;
        Row { head, query, first: end - min(end, self.window), end: min(end, self.keys) }
    }

    /// Where `row` starts in the queries or in the output.
    pub fn start_of(x: &Operand, row: Row) -> u32 {
        x.place(row.head) + row.query * x.stride(0usize)
    }

    /// Where `key` of `key_head` starts in the keys, and where in the values.
    pub fn starts_of_key(&self, key_head: u32, key: u32) -> (u32, u32) {
        let is_paged = self.slots.table.is_given();
        let (holder, line) = if comptime!(is_paged) {
            let (block, line) = self.slots.slot_of(key_head / self.key_heads, key);
            (block * self.key_heads + key_head % self.key_heads, line)
        } else {
            (key_head, key)
        };
        (
            self.k.place(holder) + line * self.k.stride(0usize),
            self.v.place(holder) + line * self.v.stride(0usize),
        )
    }

    /// The score of `key` for `row`, given their dot product. It is minus infinity if the row does not see it.
    pub fn score<F: Float>(&self, row: Row, key: u32, product: F) -> F {
        let mut score = product * float::of_bits::<F>(self.scale);
        #[unroll]
        for index in 0..self.softcap.len() {
            let cap = float::of_bits::<F>(self.softcap[index]);
            score = cap * functions::tanh::<F>(score / cap);
        }
        let mut is_seen = (key >= row.first) & (key < row.end);
        let is_masked = self.mask.is_given();
        if comptime!(is_masked) {
            let start = self.mask.place(row.head * self.q.size(0usize) + row.query);
            let entry = self.mask.get(start + min(key, self.keys - 1) * self.mask.stride(0usize));
            if comptime!(self.mask.key.dtype == DType::Bool) {
                is_seen &= entry.low != 0;
            } else {
                score += float::of_bits::<F>(entry);
            }
        }
        select(is_seen, score, -infinity::<F>())
    }
}

/// `exp(score - top)`, which is 0 if both are minus infinity.
#[cube]
pub fn weight_of<F: Float>(score: F, top: F) -> F {
    functions::exp::<F>(
        score - select(float::equal::<F>(top, -infinity::<F>()), float::zero::<F>(), top),
    )
}

/// What the weighted sum of a row is multiplied by. A row that sees no key gives zeros.
#[cube]
pub fn inverse_of<F: Float>(total: F) -> F {
    select(
        float::equal::<F>(total, float::zero::<F>()),
        float::zero::<F>(),
        float::one::<F>() / total,
    )
}
