//! The paged KV cache on the devices: blocks of tokens, which any sequence may hold.

use tensor_core::{AttentionOptions, Result, Tensor};

use crate::model::Model;
use crate::step::{Segment, Uploads};

/// The tokens of a block. Attention is as fast over blocks of this length as over whole sequences,
/// and a prefix that ends inside one is copied, so shorter ones would save only a little memory.
pub(crate) const BLOCK_LEN: usize = 192;

#[derive(Debug)]
pub(crate) struct KvCache {
    pub stages: Vec<StageCache>,
    block_len: usize,
    blocks: usize,
}

#[derive(Debug)]
pub(crate) struct StageCache {
    pub layers: Vec<LayerCache>,
    pub uploads: Uploads,
}

/// The keys and the values, each `[blocks, heads, block length, size]`.
#[derive(Debug)]
pub(crate) struct LayerCache([Tensor; 2]);

impl KvCache {
    /// One without any block.
    pub fn new(model: &Model, block_len: usize) -> Self {
        let count = model.stages.len();
        let stage = |_| StageCache { layers: Vec::new(), uploads: Uploads::new(count) };
        Self { stages: (0..count).map(stage).collect(), block_len, blocks: 0 }
    }

    /// Adds `count` blocks, and keeps those that it has.
    pub fn grow(&mut self, model: &Model, count: usize) -> Result<()> {
        let shape = [count, model.config.kv_heads, self.block_len, model.config.head_dim];
        for (cache, stage) in self.stages.iter_mut().zip(&model.stages) {
            for tensor in cache.layers.iter_mut().flat_map(|layer| &mut layer.0) {
                *tensor = tensor.pad(&[(0, count), (0, 0), (0, 0), (0, 0)], 0)?;
            }
            let zeros = || Tensor::zeros(shape, model.cache_dtype, &stage.device);
            while cache.layers.len() < stage.layers.len() {
                cache.layers.push(LayerCache([zeros()?, zeros()?]));
            }
        }
        self.blocks += count;
        Ok(())
    }

    /// How many more blocks the devices have memory for, if each keeps `spare` bytes. It waits for them.
    pub fn room(&self, model: &Model, spare: u64) -> Result<usize> {
        let block = model.config.cache_bytes(model.cache_dtype) * self.block_len as u64;
        // While it grows, a tensor of keys or values is there twice.
        let spare = spare + block / 2 * self.blocks as u64;
        let mut room = u64::MAX;
        for stage in model.stages.iter().filter(|stage| !stage.layers.is_empty()) {
            let free = stage.device.memory()?.available().saturating_sub(spare);
            room = room.min(free / (block * stage.layers.len() as u64));
        }
        Ok(room.try_into().unwrap_or(usize::MAX))
    }
}

impl LayerCache {
    /// Writes a segment's keys and values, and attends to all that its sequences have.
    pub fn attend<'a>(
        &mut self,
        [queries, keys, values]: &[Tensor; 3],
        Segment { position, table, .. }: &'a Segment,
        options: AttentionOptions<'a>,
    ) -> Result<Tensor> {
        let [all_keys, all_values] = &mut self.0;
        all_keys.cache_write_(position, keys, Some(table))?;
        all_values.cache_write_(position, values, Some(table))?;
        queries.attention(all_keys, all_values, options.causal_from(position).block_table(table))
    }

    pub fn copy_block(&mut self, [from, to]: [usize; 2]) -> Result<()> {
        for tensor in &mut self.0 {
            // A view would share the cache, which the write would then copy whole.
            let index = Tensor::full([1], from, tensor_core::DType::I32, &tensor.device())?;
            let block = tensor.index_select(0, &index)?;
            tensor.slice_assign_([to, 0, 0, 0], &block)?;
        }
        Ok(())
    }
}
