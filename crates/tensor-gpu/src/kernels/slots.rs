//! Finds the tokens of each sequence in a cache, whose first dimension is sequences or blocks.

use cubecl::prelude::*;
use tensor_ir::{Layout, RangeSubject, Result};

use crate::context::Context;
use crate::cube::operand::Operand;
use crate::faults::Flag;
use crate::launch::{Binding, MAX_PLACES, arguments, too_many};
use crate::view::View;

arguments! {
    /// Where in a cache the tokens of a batch lie.
    SlotsArguments as Slots, SlotsExpand {
        position: Option<Binding> => Operand,
        /// The first position at which the tokens would not fit.
        end: usize => u32,
        position_flag: Option<Flag> => Operand,
        table: Option<Binding> => Operand,
        entries: usize => u32,
        /// The entries of each sequence.
        width: usize => u32,
        blocks: usize => u32,
        block_len: usize => u32,
        block_flag: Option<Flag> => Operand,
    }
}

/// How many tokens of each sequence a cache has room for.
pub fn capacity(cache: &View, table: Option<&View>) -> usize {
    cache.dims()[2].saturating_mul(table.map_or(1, |table| table.dims()[1]))
}

impl SlotsArguments {
    /// For `batch` sequences of so many `tokens`, each from its position. Errors name `op`.
    pub fn new(
        cx: &mut Context,
        op: &'static str,
        cache: &View,
        [position, table]: [Option<&View>; 2],
        [batch, tokens]: [usize; 2],
    ) -> Result<Self> {
        let end = capacity(cache, table).saturating_sub(tokens) + 1;
        if end > MAX_PLACES {
            return Err(too_many(end));
        }
        let blocks = cache.dims()[0];
        let mut flag = |given: Option<&View>, subject: RangeSubject, end: usize| {
            given
                .map(|_| cx.flag(op, move |value| subject.error_message(value, 0, end as i64)))
                .transpose()
        };
        let each = |position: &View| {
            let stride = if position.numel() == 1 { 0 } else { position.layout.strides()[0] };
            position.with(Layout::of(position.layout.offset, [(batch, stride)])).input(0)
        };
        Ok(Self {
            position: position.map(each).transpose()?,
            end,
            position_flag: flag(position, RangeSubject::Position, end)?,
            table: table.map(|table| table.input(0)).transpose()?,
            entries: table.map_or(0, View::numel),
            width: table.map_or(0, |table| table.dims()[1]),
            blocks,
            block_len: cache.dims()[2],
            block_flag: flag(table, RangeSubject::Block, blocks)?,
        })
    }

    /// For a kernel that writes to no cache.
    pub fn none() -> Self {
        Self {
            position: None,
            end: 0,
            position_flag: None,
            table: None,
            entries: 0,
            width: 0,
            blocks: 0,
            block_len: 0,
            block_flag: None,
        }
    }
}

#[cube]
impl Slots {
    pub fn position_of(&self, sequence: u32) -> u32 {
        let is_given = self.position.is_given();
        if comptime!(is_given) {
            self.position_flag.checked(self.position.at(sequence), self.end)
        } else {
            0u32.runtime()
        }
    }

    pub fn block_at(&self, entry: u32) -> u32 {
        self.block_flag.checked(self.table.at(entry), self.blocks)
    }

    /// The sequence or the block that holds a token, and the token's row in it.
    pub fn slot_of(&self, sequence: u32, token: u32) -> (u32, u32) {
        let is_paged = self.table.is_given();
        if comptime!(is_paged) {
            (self.block_at(sequence * self.width + token / self.block_len), token % self.block_len)
        } else {
            (sequence, token)
        }
    }

    /// Each of so many `threads` calls this, since an entry must name a block even if no token lies in it.
    pub fn check_table(&self, thread: u32, threads: u32) {
        let is_paged = self.table.is_given();
        if comptime!(is_paged) {
            for entry in range_stepped(thread, self.entries, threads) {
                self.block_at(entry);
            }
        }
    }
}
