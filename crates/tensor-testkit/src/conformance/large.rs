//! Tensors of more elements than 65,535 workgroups of a GPU hold, with results that are known.

use anyhow::{Result, ensure};
use teletensor::{DType, Device, Tensor};

/// Past 65,535 workgroups of 128 threads, and a multiple of no workgroup.
const LEN: usize = 8_400_003;

pub fn check(device: &Device) -> Result<()> {
    let same = |what: &str, got: Tensor, want: &dyn Fn(usize) -> usize| {
        let got: Vec<i64> = got.to_dtype(DType::I64)?.to_vec()?;
        let wrong = got.iter().enumerate().find(|(i, value)| **value != want(*i) as i64);
        ensure!(wrong.is_none(), "a large {what} has the wrong element {wrong:?}");
        Ok(())
    };
    let x = Tensor::arange(0, LEN, 1, DType::I32, device)?;
    same("sum of two", x.add(&x)?, &|i| 2 * i)?;
    same("cast", x.to_dtype(DType::U8)?, &|i| i % 256)?;
    same("index_select", x.flip(0)?, &|i| LEN - 1 - i)?;
    same("transposition", x.reshape([3, LEN / 3])?.t()?.contiguous()?, &|i| {
        i % 3 * (LEN / 3) + i / 3
    })?;
    same("cumsum", x.cumsum(0)?, &|i| i * (i + 1) / 2)?;
    same("sum", x.sum()?, &|_| LEN * (LEN - 1) / 2)?;
    same("argmax", x.argmax(0, false)?, &|_| LEN - 1)?;

    // Kernels that give a row a workgroup.
    let rows = x.narrow(0, 0, 140_002)?.to_dtype(DType::F32)?.reshape([70_001, 2])?;
    same("softmax", rows.softmax(1)?.mul(100)?, &|i| [26, 73][i % 2])?;
    same("matmul", rows.unsqueeze(1)?.matmul(&Tensor::ones([2, 1], DType::F32, device)?)?, &|i| {
        4 * i + 1
    })?;
    let ramp = |rows: usize, columns: usize| {
        x.narrow(0, 0, rows * columns)?.remainder(5)?.to_dtype(DType::F32)?.reshape([rows, columns])
    };
    let element =
        |i: usize| (0..22).map(|k| (i / 132 * 22 + k) % 5 * ((k * 132 + i % 132) % 5)).sum();
    same("wide matmul", ramp(70, 22)?.matmul(&ramp(22, 132)?)?, &element)?;
    same("sort", rows.reshape(-1)?.sort(0, true)?.1, &|i| 140_001 - i)?;
    let places = x.narrow(0, 0, 140_002)?.remainder(2)?;
    same("scatter_add", places.narrow(0, 0, 2)?.scatter_add(0, &places, &places)?, &|i| 70_002 * i)
}
