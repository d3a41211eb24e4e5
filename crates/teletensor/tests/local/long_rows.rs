//! Rows that the CPU's kernels take in several slices, and places past 2^31.

use teletensor::{AttentionOptions, DType, Result, Tensor};

use crate::cpu;

/// Two slices and part of a third.
const LEN: usize = 600_002;

#[test]
fn a_long_sort_is_stable_with_nan_largest() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let mixed = |_| if random.u8(..) == 0 { f32::NAN } else { random.u16(..) as f32 };
    let mixed = Vec::from_iter((0..2 * LEN).map(mixed));
    let falling = Vec::from_iter((0..LEN).map(|i| (LEN - i) as f32));
    for values in [mixed, falling, vec![1.0; LEN]] {
        let x = Tensor::from_slice(&values, [values.len()], &cpu())?;
        let mut want = Vec::from_iter(0..values.len() as i64);
        want.sort_by(|i, j| values[*i as usize].total_cmp(&values[*j as usize]));
        assert!(x.sort(0, false)?.1.to_vec::<i64>()? == want);
        want.sort_by(|i, j| values[*j as usize].total_cmp(&values[*i as usize]));
        for k in [1, 1000, LEN / 2, LEN - 1] {
            assert!(x.topk(k, 0, true)?.1.to_vec::<i64>()? == want[..k], "top {k}");
        }
    }
    Ok(())
}

#[test]
fn long_rows_are_moved_whole() -> Result<()> {
    let x = Tensor::arange(0, 2 * LEN, 1, DType::I32, &cpu())?;
    let (evens, odds) = (x.slice_step(0, 0.., 2)?, x.slice_step(0, 1.., 2)?);
    let in_order = Vec::from_iter(0..2 * LEN as i32);
    assert!(Tensor::stack(&[&evens, &odds], 1)?.to_vec::<i32>()? == in_order);
    let (mut apart, odd): (Vec<i32>, Vec<i32>) = in_order.iter().partition(|i| *i % 2 == 0);
    apart.extend(odd);
    assert!(Tensor::cat(&[&evens, &odds], 0)?.to_vec::<i32>()? == apart);
    let transposed = x.reshape([LEN, 2])?.t()?;
    assert!(transposed.contiguous()?.to_vec::<i32>()? == apart);
    let second = Tensor::from_vec(vec![1i64], [1], &x.device())?;
    assert!(transposed.index_select(0, &second)?.to_vec::<i32>()? == apart[LEN..]);
    Ok(())
}

#[test]
fn each_part_of_a_long_row_meets_its_own_angles_weights_and_mask() -> Result<()> {
    let device = cpu();
    let random = |shape: &[usize]| Tensor::rand(shape, DType::F64, &device);
    let assert_close = |got: Tensor, want: Tensor| {
        let error = got.sub(&want)?.abs()?.max()?.item::<f64>()?;
        assert!(error < 1e-10, "{error}");
        Ok::<_, teletensor::Error>(())
    };

    let (a, b) = (random(&[2, LEN])?, random(&[2, LEN])?);
    let (cos, sin) = (random(&[LEN])?, random(&[2, LEN])?);
    let rotated = [a.mul(&cos)?.sub(&b.mul(&sin)?)?, b.mul(&cos)?.add(&a.mul(&sin)?)?];
    assert_close(Tensor::cat(&[&a, &b], 1)?.rope(&cos, &sin)?, Tensor::cat(&rotated, 1)?)?;
    let pairs = Tensor::stack(&[&a, &b], 2)?.flatten(1, 2)?;
    assert_close(pairs.rope_interleaved(&cos, &sin)?, Tensor::stack(&rotated, 2)?.flatten(1, 2)?)?;

    let (weight, bias) = (random(&[LEN])?, random(&[LEN])?);
    let normal = a.sub(&a.mean_dim(1, true)?)?.div(&a.var_dim(1, 0, true)?.sqrt()?)?;
    assert_close(a.layer_norm(&weight, Some(&bias), 0.0)?, normal.mul(&weight)?.add(&bias)?)?;

    let (q, keys) = (random(&[1, 1, 2, 1])?, random(&[1, 1, LEN, 1])?);
    let scores = q.matmul(&keys.transpose(2, 3)?)?.add(&a)?.exp()?;
    let want = scores.div(&scores.sum_dim(3, true)?)?.matmul(&keys)?;
    assert_close(q.attention(&keys, &keys, AttentionOptions::default().mask(&a))?, want)
}

#[test]
#[cfg(target_pointer_width = "64")]
fn places_past_two_to_the_31_are_written_read_and_found() -> Result<()> {
    const FAR: usize = (1 << 31) + 5;
    let device = cpu();
    // Zeros that nothing writes take no memory.
    let mut x = Tensor::zeros([FAR + 3], DType::U8, &device)?;
    x.slice_assign_([FAR], &Tensor::from_vec(vec![7u8, 2], [2], &device)?)?;
    assert_eq!(x.narrow(0, FAR - 1, 4)?.to_vec::<u8>()?, [0, 7, 2, 0]);
    assert_eq!(x.argmax(0, false)?.item::<i64>()?, FAR as i64);
    assert_eq!(x.reshape([2, (FAR + 3) / 2])?.sum_dim(1, false)?.to_vec::<i64>()?, [0, 9]);
    for dtype in [DType::I64, DType::U32] {
        let far = Tensor::arange(FAR, FAR + 2, 1, dtype, &device)?;
        assert_eq!(x.gather(0, &far)?.to_vec::<u8>()?, [7, 2]);
        assert_eq!(x.index_select(0, &far)?.to_vec::<u8>()?, [7, 2]);
    }
    let ones = Tensor::ones([1], DType::F32, &device)?.expand([(1 << 32) + 512])?;
    assert_eq!(ones.sum()?.item::<f32>()?, 4_294_967_808.0);
    Ok(())
}
