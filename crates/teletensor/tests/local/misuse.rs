use teletensor::{AttentionOptions, ConvOptions, DType, ErrorKind, PoolOptions, Tensor};

use crate::cpu;

#[test]
fn a_wrong_shape_dtype_or_device_names_the_op_and_both_sides() {
    let device = cpu();
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, &device).unwrap();
    let (x, ints) = (ones(&[2, 3]), Tensor::ones([2, 3], DType::I32, &device).unwrap());
    let elsewhere = Tensor::ones([2, 3], DType::F32, &cpu()).unwrap();
    let (image, huge) = (ones(&[1, 2, 4, 4]), usize::MAX);
    let padding = Tensor::ones([4], DType::I64, &device).unwrap();
    let cases = [
        (x.add(&ones(&[4])), "add(f32[2, 3], f32[4]): [2, 3] and [4] do not broadcast"),
        (x.mul(&ints), "mul(f32[2, 3], i32[2, 3]): dtypes f32 and i32 differ"),
        (x.sub(&elsewhere), "sub: one tensor is on cpu and one on another session of cpu"),
        (x.matmul(&x), "matmul(f32[2, 3], f32[2, 3]): the inner sizes 3 and 2 differ"),
        (ones(&[5]).matmul(&x), "matmul(f32[5], f32[2, 3])"),
        (ints.exp(), "exp(i32[2, 3]): its input is i32, and must be one of f64, f32, f16, bf16"),
        (ints.add(0.5), "add_scalar(i32[2, 3]): 0.5 is not a value of i32"),
        (x.softmax(2), "softmax(f32[2, 3]): there is no dimension 2"),
        (x.sum_dim([1, -1], false), "dimension -1 is given twice"),
        (x.reshape([4, -1]), "reshape(f32[2, 3]): [4, -1] cannot hold 6 elements"),
        (x.reshape([-1, -1]), "cannot hold 6 elements"),
        (x.reshape([7]), "[7] has 7 elements, not 6"),
        (x.permute([0, 0]), "does not name each of 2 dimensions once"),
        (x.expand([3, 3]), "do not broadcast"),
        (x.narrow(1, huge, 2), "is outside dimension 1, of size 3"),
        (x.slice_step(1, .., 0), "the step is 0"),
        (x.select(0, -3), "index -3 is outside dimension 0"),
        (x.pad(&[(huge, huge)], 0), "past the limit"),
        (x.gather(0, &x), "the index is f32"),
        (x.slice_assign([1, 1], &x), "slice_assign(f32[2, 3], f32[2, 3])"),
        (ones(&[0]).max(), "dimension 0 is empty"),
        (Tensor::cat(&[&x, &ones(&[2, 4])], 0), "[2, 3] and [2, 4] differ outside dimension 0"),
        (Tensor::ones([1; 9], DType::U8, &device), "rank 9 is past the limit of 8"),
        (Tensor::ones([huge, huge, 0], DType::U8, &device), "past the limit"),
        (Tensor::full([1], 256, DType::U8, &device), "256 is not a value of u8"),
        (Tensor::arange(0, 5, 0, DType::I64, &device), "never lead from 0 to 5"),
        (Tensor::from_vec(vec![1u8; 5], [2, 3], &device), "u8[2, 3] takes 6 values, not 5"),
        (
            image.conv2d(&ones(&[1, 3, 1, 1]), None, ConvOptions::default()),
            "the input has 2 channels",
        ),
        (image.conv2d(&image, None, ConvOptions::default().stride([0, 1])), "stride 0"),
        (
            image.attention(&image, &image, AttentionOptions::default().mask(&padding)),
            "the mask is i64; make it bool with mask.ne(0)",
        ),
        (image.max_pool2d(PoolOptions::new([5, 5])), "the window spans 5"),
        (
            ones(&[1, 3, 4, 4]).attention(&image, &image, AttentionOptions::default()),
            "3 query heads",
        ),
    ];
    for (result, words) in cases {
        let error = result.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidUse && error.to_string().contains(words),
            "{words}: {error:?}"
        );
    }
    assert!(
        x.to_vec::<f64>()
            .unwrap_err()
            .to_string()
            .contains("to_vec(f32[2, 3]): cannot read it as f64")
    );
    assert!(x.item::<f32>().unwrap_err().to_string().contains("6 elements"));
    device.sync().unwrap();
}

#[test]
fn an_update_that_is_refused_leaves_its_tensor_as_it_was() {
    let device = cpu();
    let mut x = Tensor::ones([3], DType::F32, &device).unwrap();
    let wide = Tensor::ones([2, 3], DType::F32, &device).unwrap();
    assert!(x.add_(&wide).unwrap_err().to_string().contains("would change its shape"));
    assert!(x.slice_assign_([1], &x.clone()).is_err());
    assert_eq!(x.to_vec::<f32>().unwrap(), [1.0; 3]);
}
