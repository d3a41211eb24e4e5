//! What a backend is asked to run, seen by one that only records its ops.

use teletensor::backend::{Capabilities, DTypeSet, DeviceInfo, Op};
use teletensor::{
    AttentionOptions, ConvOptions, DType, Device, DeviceKind, Precision, Quantization, Result,
    Tensor,
};
use tensor_testkit::Recorder;

/// The ops that `program` makes a device with these `capabilities` run.
fn ops_of(capabilities: Capabilities, program: impl Fn(&Device) -> Result<()>) -> Result<Vec<Op>> {
    let recorder = Recorder::default();
    let device = recorder.device(DeviceInfo::new("recorder", DeviceKind::Other, capabilities));
    program(&device)?;
    device.sync()?;
    Ok(recorder.ops())
}

fn precision_of(op: &Op) -> Option<Precision> {
    match op {
        Op::Matmul { precision } | Op::Linear { precision } | Op::ExpertMatmul { precision } => {
            Some(*precision)
        }
        Op::Attention { params } | Op::AttentionGrad { params } => Some(params.precision),
        Op::Conv2d { params }
        | Op::ConvTranspose2d { params, .. }
        | Op::Conv2dWeightGrad { params, .. } => Some(params.precision),
        _ => None,
    }
}

fn leaf(device: &Device) -> Result<Tensor> {
    Tensor::ones([2, 2, 2, 32], DType::F32, device)?.require_grad()
}

#[test]
fn an_op_its_decomposition_and_its_gradient_have_the_precision_set_at_the_call() -> Result<()> {
    let programs: [fn(&Tensor) -> Result<Tensor>; 7] = [
        |x| x.linear(&x.flatten(0, 2)?, &x.reshape(-1)?.narrow(0, 0, 8)?),
        |x| x.matmul(&x.t()?),
        |x| x.reshape(-1)?.matmul(&x.reshape(-1)?),
        |x| x.attention(x, x, AttentionOptions::default().causal()),
        |x| x.conv2d(x, None, ConvOptions::default()),
        |x| x.matmul_quantized(&x.flatten(0, 2)?.quantize(Quantization::Q4_0)?, Quantization::Q4_0),
        |x| {
            let index = Tensor::zeros([4, 2], DType::I64, &x.device())?;
            x.flatten(0, 1)?.expert_matmul(&x.flatten(0, 1)?.t()?, &index)
        },
    ];
    for (number, program) in programs.into_iter().enumerate() {
        for capabilities in [Capabilities::all(), Capabilities::core(DTypeSet::ALL)] {
            for set in [None, Some(Precision::High), Some(Precision::Medium)] {
                let ops = ops_of(capabilities.clone(), |device| {
                    if let Some(precision) = set {
                        device.set_matmul_precision(precision);
                    }
                    let out = program(&leaf(device)?)?;
                    let later = if set.is_some() { Precision::Highest } else { Precision::Medium };
                    device.set_matmul_precision(later);
                    out.sum()?.backward()
                })?;
                let mut asked: Vec<_> = ops.iter().filter_map(precision_of).collect();
                asked.dedup();
                assert_eq!(asked, [set.unwrap_or(Precision::Highest)], "program {number}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_device_that_has_the_gradient_of_attention_gets_it_as_one_op() -> Result<()> {
    let ops = ops_of(Capabilities::all(), |device| {
        let x = leaf(device)?;
        x.attention(&x, &x, AttentionOptions::default())?.sum()?.backward()
    })?;
    let matmuls: Vec<_> = ops.iter().filter(|op| precision_of(op).is_some()).collect();
    assert!(matches!(matmuls[..], [Op::Attention { .. }, Op::AttentionGrad { .. }]), "{ops:?}");
    Ok(())
}

#[test]
fn a_cpu_rounds_no_more_than_each_precision_allows() -> Result<()> {
    let factors = [
        (DType::F32, Precision::Highest, 1e-6),
        (DType::F32, Precision::High, 5e-4),
        (DType::F32, Precision::Medium, 4e-3),
        // Only `f32` may be rounded, so these differ by the result's own rounding.
        (DType::F16, Precision::Medium, 3e-4),
        (DType::BF16, Precision::Highest, 2.5e-3),
    ];
    let ops: [fn(&Tensor, &Tensor) -> Result<Tensor>; 3] = [
        |x, weight| x.flatten(1, -1)?.matmul(&weight.flatten(1, -1)?.t()?),
        |x, weight| x.conv2d(weight, None, ConvOptions::default().padding([1; 2])),
        |x, weight| x.conv_transpose2d(weight, None, ConvOptions::default(), [0; 2]),
    ];
    for options in teletensor::CpuOptions::default().threads(2).for_each_instruction_set() {
        let device = &Device::cpu_with(&options);
        for ((dtype, precision, bound), op) in
            factors.into_iter().flat_map(|it| ops.map(|op| (it, op)))
        {
            device.set_matmul_precision(precision);
            let [x, weight] =
                [(); 2].map(|()| Tensor::randn([96, 96, 2, 2], dtype, device).unwrap());
            let want = op(&x.to_dtype(DType::F64)?, &weight.to_dtype(DType::F64)?)?;
            let errors = op(&x, &weight)?.to_dtype(DType::F64)?.sub(&want)?;
            let error: f64 = errors.square()?.sum()?.div(&want.square()?.sum()?)?.sqrt()?.item()?;
            assert!(error < bound, "{dtype} at {precision:?} on {}: {error:e}", device.name()?);
        }
    }
    Ok(())
}
