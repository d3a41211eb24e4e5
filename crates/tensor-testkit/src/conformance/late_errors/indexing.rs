//! Indices, offsets and weights that only the device can see to be wrong.

use anyhow::Result;
use teletensor::{Device, EmbeddingBagOptions, ScatterReduce, Tensor};

pub fn check(device: &Device, poisoned: impl Fn(Tensor, &str) -> Result<()>) -> Result<()> {
    let floats = |values: [f32; 3]| Tensor::from_slice(&values, [3], device);
    let longs = |values: [i64; 3]| Tensor::from_slice(&values, [3], device);
    let x = floats([1., 2., 3.])?;

    // The last is 1 in its low 32 bits.
    for bad in [3, -4, (1 << 32) + 1] {
        let index = longs([0, bad, 1])?;
        poisoned(x.scatter(0, &index, &x)?, "out of range")?;
        poisoned(x.scatter_reduce(0, &index, &x, ScatterReduce::Amax, true)?, "out of range")?;
        poisoned(x.index_add(0, &index, &x)?, "out of range")?;
        // In a matrix, it could name an element of another row.
        let words = format!("index {bad} is out of range -3..3");
        let (matrix, rows) = (x.expand([3, 3])?, longs([1; 3])?);
        poisoned(matrix.index(&[&rows, &index])?, &words)?;
        poisoned(matrix.index_put(&[&rows, &index], &x, false)?, &words)?;
    }
    poisoned(x.masked_scatter(&x.gt(0)?, &x.narrow(0, 0, 2)?)?, "index 2 is out of range")?;

    for offsets in [[1, 1, 2], [0, 2, 1], [0, 1, 4]] {
        let offsets = longs(offsets)?;
        let options = EmbeddingBagOptions::default().offsets(&offsets);
        poisoned(x.unsqueeze(1)?.embedding_bag(&longs([0, 1, 2])?, options)?, "offsets must")?;
    }
    for bad in [-1., f32::INFINITY, f32::NAN] {
        let weights = floats([0.5, bad, 1.])?;
        poisoned(weights.multinomial(2, true)?, "a weight is negative, infinite or NaN")?;
        poisoned(weights.bernoulli()?, "a probability is outside 0 to 1")?;
    }
    poisoned(floats([0.; 3])?.multinomial(1, true)?, "0 positive weights, and needs 1")?;
    poisoned(floats([0., 1., 0.])?.multinomial(2, false)?, "1 positive weights, and needs 2")
}
