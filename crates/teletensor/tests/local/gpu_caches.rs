//! The GPU's attention and cache writes, on sequences of several tiles of keys.

use teletensor::{AttentionOptions, DType, Device, GpuOptions, Result, Tensor};

use crate::{cpu, gpu};

/// Three sequences get 70 tokens and then one, from their own positions in a paged cache.
fn decode(table: [i32; 12], device: &Device) -> Result<Vec<f32>> {
    let wave = |shape: [usize; 4], step: f64| {
        let len: usize = shape.iter().product();
        let values = (0..len).map(|i| (i as f64 * step).sin() as f32).collect();
        Tensor::from_vec(values, shape, device)
    };
    let table = Tensor::from_slice(&table, [3, 4], device)?;
    let mut keys = wave([12, 2, 40, 8], 0.3)?.to_dtype(DType::F16)?;
    let mut values = wave([12, 2, 40, 8], 0.7)?.to_dtype(DType::F16)?;
    let mut all = Vec::new();
    for (starts, len) in [([0, 37, 89], 70), ([70, 107, 159], 1)] {
        let position = Tensor::from_slice(&starts, [3], device)?;
        keys.cache_write_(&position, &wave([3, 2, len, 8], 1.1)?, Some(&table))?;
        values.cache_write_(&position, &wave([3, 2, len, 8], 1.3)?, Some(&table))?;
        let q = wave([3, 4, len, 8], 1.7)?;
        let whole = AttentionOptions::default().causal_from(&position).block_table(&table);
        for options in [whole, whole.window(67)] {
            all.extend(q.attention(&keys, &values, options)?.to_vec::<f32>()?);
        }
    }
    all.extend(values.to_dtype(DType::F32)?.to_vec::<f32>()?);
    assert_eq!(device.stats()?.copies, 0);
    Ok(all)
}

#[test]
fn a_paged_cache_is_written_in_place_and_read_as_on_the_cpu() {
    let Some(device) = gpu(GpuOptions::default()) else { return };
    // The second names blocks twice, within a sequence and between them.
    for table in [[7, 2, 9, 0, 4, 11, 1, 6, 3, 10, 5, 8], [7, 7, 9, 0, 4, 7, 1, 6, 3, 1, 1, 4]] {
        let got = decode(table, &device).unwrap();
        let want = decode(table, &cpu()).unwrap();
        assert_eq!(got.len(), want.len());
        let is_close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() < 1e-5);
        assert!(is_close, "{table:?}");
    }
}
