//! Positions, block tables and experts that are out of range.

use anyhow::Result;
use teletensor::{AttentionOptions, DType, Device, Quantization, Tensor};

/// `poisoned` checks that a tensor has failed with these words.
pub fn check(device: &Device, poisoned: impl Fn(Tensor, &str) -> Result<()>) -> Result<()> {
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, device);
    let integers = |values: &[i64], shape: &[usize]| Tensor::from_slice(values, shape, device);
    // Each of two sequences has room for six tokens, and gets two.
    let both = |position: &Tensor, table: Option<&Tensor>, words: &str| {
        let tokens = ones(&[2, 1, 2, 1])?;
        let mut cache = ones(if table.is_some() { &[4, 1, 3, 1] } else { &[2, 1, 6, 1] })?;
        let mut options = AttentionOptions::default().causal_from(position);
        if let Some(table) = table {
            options = options.block_table(table);
        }
        poisoned(tokens.attention(&cache, &cache, options)?, words)?;
        cache.cache_write_(position, &tokens, table)?;
        poisoned(cache, words)
    };
    let table = integers(&[0, 1, 2, 3], &[2, 2])?;
    for bad in [5, -1, 1 << 32, i64::MAX] {
        let position = integers(&[4, bad], &[2])?;
        both(&position, None, "position")?;
        both(&position, Some(&table), "position")?;
    }
    let by_blocks = |experts: usize, index: &Tensor| {
        let format = Quantization::Q5_0;
        let blocks = Tensor::zeros([experts, 2, format.block_bytes()], DType::U8, device)?;
        ones(&[index.shape()[0], 1, 32])?.expert_matmul_quantized(&blocks, index, format)
    };
    let start = integers(&[0, 0], &[2])?;
    for bad in [4, -1, 1 << 32] {
        // No token lies in the last block.
        both(&start, Some(&integers(&[0, 1, 2, bad], &[2, 2])?), "block")?;
        for tokens in [1, 3, 8] {
            let index = integers(&[0, bad].repeat(tokens), &[tokens, 2])?;
            let rows = ones(&[tokens, 1, 2])?;
            poisoned(rows.expert_matmul(&ones(&[4, 2, 2])?, &index)?, "out of range")?;
            poisoned(by_blocks(4, &index)?, "out of range")?;
        }
    }

    // Even where no value would be read or written.
    let (no_blocks, tokens) = (ones(&[0, 1, 3, 1])?, ones(&[2, 1, 2, 1])?);
    let options = AttentionOptions::default().block_table(&table);
    poisoned(tokens.attention(&no_blocks, &no_blocks, options)?, "block")?;
    let mut cache = tokens.clone();
    cache.cache_write_(&integers(&[3], &[])?, &tokens.narrow(2, 0, 0)?, None)?;
    poisoned(cache, "position")?;
    poisoned(by_blocks(0, &table)?, "out of range")?;
    poisoned(ones(&[2, 1, 2])?.expert_matmul(&ones(&[0, 2, 2])?, &table)?, "out of range")
}
