//! Every layer against PyTorch's, from `fixtures/make_nn.py`: names, values and gradients, with
//! `f32`, `f16` and `bf16` weights beside `f32` activations.

use std::any::type_name;

use teletensor::ErrorKind::InvalidUse;
use teletensor::nn::{
    BatchNorm, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Dropout,
    Embedding, GroupNorm, Gru, InstanceNorm, Layer, LayerNorm, Linear, Lstm, Module,
    MultiheadAttention, RmsNorm, RnnOptions, Sequential,
};
use teletensor::{AttentionOptions, ConvOptions, DType, Device, Result, Tensor, no_grad};

use super::reference::{Reference, assert_close};
use super::{assert_fails, cpu};

const WHISPER: [&str; 4] = ["q_proj", "k_proj", "v_proj", "out_proj"];

fn options<const N: usize>() -> ConvOptions<N> {
    ConvOptions::default()
}

fn boxed(layer: impl Layer + 'static) -> Box<dyn Layer> {
    Box::new(layer)
}

fn one_input_layers(device: &Device) -> Result<Vec<(&'static str, Box<dyn Layer>)>> {
    let evaluating =
        Sequential::new().append(Dropout::new(0.5)?).append(BatchNorm::new(3, device)?);
    evaluating.eval();
    let chain = Sequential::new()
        .append(Embedding::new(5, 3, device)?)
        .append(Linear::new(3, 4, device)?)
        .append_fn(Tensor::relu)
        .append(Sequential::from_iter([Linear::new(4, 4, device)?, Linear::new(4, 2, device)?]))
        .append_fn(|x| x.softmax(-1));
    let up1 = ConvTranspose1d::new(2, 6, [3], options().stride([2]).groups(2), device)?;
    let up2 = ConvTranspose2d::new(2, 3, [3, 3], options().stride([2, 2]).padding([1, 1]), device)?;
    let up3 = ConvTranspose3d::new(2, 1, [2, 1, 2], options(), device)?;
    Ok(vec![
        ("linear", boxed(Linear::new(3, 2, device)?)),
        ("linear without bias", boxed(Linear::new(3, 2, device)?.without_bias())),
        ("embedding", boxed(Embedding::new(4, 3, device)?)),
        ("conv1d", boxed(Conv1d::new(4, 2, [3], options().stride([2]).groups(2), device)?)),
        ("conv2d", boxed(Conv2d::new(2, 3, [2, 3], options().padding([1, 1]), device)?)),
        (
            "conv2d without bias",
            boxed(Conv2d::new(2, 3, [2, 2], options(), device)?.without_bias()),
        ),
        ("conv3d", boxed(Conv3d::new(2, 2, [2, 1, 2], options().dilation([2, 1, 1]), device)?)),
        ("conv_transpose1d", boxed(up1.with_output_padding([1]))),
        ("conv_transpose2d", boxed(up2.without_bias())),
        ("conv_transpose3d", boxed(up3)),
        ("layer_norm", boxed(LayerNorm::new(4, 1e-5, device)?)),
        ("layer_norm without bias", boxed(LayerNorm::new(4, 1e-5, device)?.without_bias())),
        ("rms_norm", boxed(RmsNorm::new(4, 1e-5, device)?)),
        ("group_norm", boxed(GroupNorm::new(2, 4, 1e-5, device)?)),
        ("instance_norm", boxed(InstanceNorm::new(1e-5))),
        ("affine instance_norm", boxed(InstanceNorm::affine(2, 1e-5, device)?)),
        ("batch_norm", boxed(BatchNorm::new(2, device)?.with_eps(1e-3).with_momentum(0.3))),
        ("batch_norm of rows", boxed(BatchNorm::new(3, device)?)),
        ("evaluation", boxed(evaluating)),
        ("sequential", boxed(chain)),
    ])
}

/// Checks one case with weights of `dtype`. They are exact in it, so the outputs and the inputs'
/// gradients must have the precision of `f32`.
fn check(
    reference: &mut Reference,
    case: &str,
    dtype: DType,
    layer: &dyn Module,
    forward: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<()> {
    layer.set_weight_dtype(dtype)?;
    let parameters = layer.named_parameters();
    let mut names = Vec::from_iter(parameters.iter().map(|(name, _)| name.clone()));
    names.sort();
    assert_eq!(names, reference.names(case, "state"), "{case}");
    for (name, parameter) in &parameters {
        parameter.set(&reference.get(case, &format!("state.{name}")).unwrap())?;
    }
    reference.check(case, &[DType::F32], |x, _| forward(x))?;
    for (name, parameter) in &parameters {
        let what = format!("{name} of {case} as {dtype}");
        assert_eq!(parameter.value().dtype(), dtype, "{what}");
        match reference.get(case, &format!("state_grad.{name}")) {
            Some(expected) => assert_close(&parameter.grad().expect(&what), &expected, &what)?,
            None => {
                let expected = reference.get(case, &format!("after.{name}")).unwrap();
                assert_close(&parameter.value(), &expected, &what)?;
            }
        }
    }
    Ok(())
}

fn check_recurrent(reference: &mut Reference, dtype: DType) -> Result<()> {
    let device = reference.device.clone();
    let plain = RnnOptions::default();
    let deep = plain.layers(2).bidirectional().batch_first();
    for (case, options) in [("lstm", plain), ("deep lstm", deep)] {
        let lstm = Lstm::new(3, 2, options, &device)?;
        check(reference, case, dtype, &lstm, |x| {
            let state = x.get(1).cloned().zip(x.get(2).cloned());
            let (y, (hidden, cell)) = lstm.forward(&x[0], state.as_ref())?;
            Ok(vec![y, hidden, cell])
        })?;
    }
    for (case, options) in [
        ("gru", plain.without_bias()),
        ("deep gru", deep),
        ("gru with dropout", plain.layers(2).dropout(1.0)),
    ] {
        let gru = Gru::new(3, 2, options, &device)?;
        check(reference, case, dtype, &gru, |x| {
            let (y, hidden) = gru.forward(&x[0], x.get(1))?;
            Ok(vec![y, hidden])
        })?;
    }
    Ok(())
}

fn check_attention(reference: &mut Reference, dtype: DType) -> Result<()> {
    let device = reference.device.clone();
    let options = AttentionOptions::default();
    let whisper = |layer: MultiheadAttention| layer.without_key_bias().with_names(WHISPER);

    let layer = whisper(MultiheadAttention::new(8, 4, &device)?);
    check(reference, "self-attention", dtype, &layer, |x| {
        Ok(vec![layer.forward(&x[0], &x[0], options.causal())?])
    })?;
    check(reference, "cached self-attention", dtype, &layer, |x| {
        let mut cache = layer.new_cache(2, 6, DType::F32)?;
        let mut outputs = Vec::new();
        for tokens in [0..2, 2..3, 3..4] {
            let position = Tensor::full([1], tokens.start, DType::I32, &device)?;
            let x = x[0].slice(1, tokens)?;
            outputs.push(layer.forward_cached(&x, &mut cache, &position, options)?);
        }
        Ok(vec![Tensor::cat(&outputs, 1)?])
    })?;

    let linear = |inputs, outputs| Linear::new(inputs, outputs, &device);
    let projections = [linear(8, 8)?, linear(3, 4)?, linear(3, 4)?, linear(8, 8)?];
    let layer = whisper(MultiheadAttention::from_projections(projections, 4)?);
    check(reference, "cross-attention", dtype, &layer, |x| {
        Ok(vec![layer.forward_cross(&x[0], &layer.project_context(&x[1])?, options)?])
    })
}

#[test]
fn every_layer_is_pytorchs_with_f32_and_with_half_precision_weights() -> Result<()> {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let mut reference = Reference::open("layers")?;
        for (case, layer) in one_input_layers(&reference.device)? {
            check(&mut reference, case, dtype, &layer, |x| Ok(vec![layer.forward(&x[0])?]))?;
        }
        check_recurrent(&mut reference, dtype)?;
        check_attention(&mut reference, dtype)?;
        assert_eq!(reference.unchecked(), [""; 0]);
    }
    Ok(())
}

#[test]
fn a_layer_keeps_no_f32_copy_of_its_half_precision_weights() -> Result<()> {
    const SIZE: usize = 128;
    fn check<M: Module>(
        new: impl Fn(&Device) -> Result<M>,
        forward: impl Fn(&M, &Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        let device = cpu();
        let layer = new(&device)?;
        let as_f32 = device.memory()?.used;
        layer.set_weight_dtype(DType::F16)?;
        let x = Tensor::ones([1, 1, SIZE], DType::F32, &device)?;
        let y = no_grad(|| forward(&layer, &x))?;
        assert_eq!(y.dtype(), DType::F32);
        let used = device.memory()?.used;
        assert!(used < as_f32 * 6 / 10, "{used} of {as_f32} bytes in {}", type_name::<M>());
        Ok(())
    }
    check(|it| Linear::new(SIZE, SIZE, it), Linear::forward)?;
    check(|it| Embedding::new(SIZE, SIZE, it), |it, x| it.forward(&x.argmax(2, false)?))?;
    check(|it| Conv1d::new(SIZE, SIZE, [1], options(), it), |it, x| it.forward(&x.t()?))?;
    check(|it| ConvTranspose1d::new(SIZE, SIZE, [1], options(), it), |it, x| it.forward(&x.t()?))?;
    check(|it| Lstm::new(SIZE, 32, RnnOptions::default(), it), |it, x| Ok(it.forward(x, None)?.0))?;
    check(
        |it| MultiheadAttention::new(SIZE, 2, it),
        |it, x| it.forward(x, x, AttentionOptions::default()),
    )
}

#[test]
fn a_reordered_cache_continues_each_beam_as_if_it_had_run_alone() -> Result<()> {
    let device = cpu();
    device.manual_seed(0);
    let options = AttentionOptions::default();
    let layer = MultiheadAttention::new(4, 2, &device)?;
    let mut cache = layer.new_cache(1, 5, DType::F32)?;
    let mut history = Tensor::zeros([1, 0, 4], DType::F32, &device)?;
    // The batch stays, grows, is permuted with a repeat, and shrinks.
    for (step, beams) in [&[0][..], &[0, 0, 0], &[2, 0, 0], &[2, 0], &[1, 0]].iter().enumerate() {
        let parents = Tensor::from_slice::<i32>(beams, [beams.len()], &device)?;
        cache.reorder(&parents)?;
        let x = Tensor::randn([beams.len(), 1, 4], DType::F32, &device)?;
        history = Tensor::cat(&[&history.index_select(0, &parents)?, &x], 1)?;
        let position = Tensor::full([1], step, DType::I32, &device)?;
        let y = layer.forward_cached(&x, &mut cache, &position, options)?;
        assert_close(&y, &layer.forward(&x, &history, options)?, &format!("step {step}"))?;
    }
    let past_the_batch = Tensor::full([1], 2, DType::I32, &device)?;
    assert_fails(cache.reorder(&past_the_batch.squeeze(0)?), InvalidUse, "no vector");
    cache.reorder(&past_the_batch)?;
    assert!(cache.keys().to_vec::<f32>().is_err());
    Ok(())
}

#[test]
fn a_half_precision_or_paged_cache_takes_a_position_for_each_sequence() -> Result<()> {
    let device = cpu();
    device.manual_seed(0);
    let plain = AttentionOptions::default();
    let layer = MultiheadAttention::new(4, 2, &device)?;
    let x = Tensor::randn([2, 4, 4], DType::F32, &device)?;
    let whole = layer.forward(&x, &x, plain.causal())?;
    // After three tokens of each, the first sequence goes on, and the second repeats its token 1.
    let next = |it: &Tensor| {
        Tensor::stack(&[it.select(0, 0)?.narrow(0, 3, 1)?, it.select(0, 1)?.narrow(0, 1, 1)?], 0)
    };
    let position = Tensor::from_vec(vec![3, 1], [2], &device)?;
    let table = Tensor::from_vec(vec![3, 0, 1, 2], [2, 2], &device)?;
    for (mut cache, options) in [
        (layer.new_cache(2, 4, DType::F16)?, plain),
        (layer.new_cache(4, 2, DType::F16)?, plain.block_table(&table)),
    ] {
        layer.forward_cached(&x.slice(1, ..3)?, &mut cache, &position.zeros_like()?, options)?;
        let y = layer.forward_cached(&next(&x)?, &mut cache, &position, options)?;
        assert_eq!(y.dtype(), DType::F32);
        assert_close(&y.to_dtype(DType::F16)?, &next(&whole)?, "the next tokens")?;
    }
    Ok(())
}

#[test]
fn a_half_precision_table_gives_its_own_dtype_unless_f32_is_asked_for() -> Result<()> {
    let device = cpu();
    let table = Embedding::from_parameters(Tensor::ones([2, 3], DType::BF16, &device)?)?;
    let ids = Tensor::zeros([1], DType::I32, &device)?;
    assert_eq!(table.forward(&ids)?.dtype(), DType::BF16);
    assert_eq!(table.with_f32_output().forward(&ids)?.to_vec::<f32>()?, [1.0; 3]);
    Ok(())
}

#[test]
fn a_misused_layer_names_the_cause() -> Result<()> {
    let device = cpu();
    let linear = |inputs, outputs| Linear::new(inputs, outputs, &device);
    let x = Tensor::zeros([4, 2, 3], DType::F32, &device)?;
    let plain = RnnOptions::default();

    let chain = Sequential::from_iter([linear(3, 4)?, linear(5, 1)?]);
    assert_fails(chain.forward(&x), InvalidUse, "layer 1: linear");
    assert_fails(chain.set_weight_dtype(DType::I32), InvalidUse, "i32 is no float");
    assert_fails(Conv1d::new(3, 4, [1], options().groups(2), &device), InvalidUse, "2 groups");
    assert_fails(GroupNorm::new(0, 4, 1e-5, &device), InvalidUse, "0 groups");
    assert_fails(Lstm::new(3, 2, plain.layers(0), &device), InvalidUse, "at least one layer");
    assert_fails(Lstm::new(3, usize::MAX, plain, &device), InvalidUse, "past the limit");
    let gru = Gru::new(3, 2, plain, &device)?;
    assert_fails(gru.forward(&x.slice(0, ..0)?, None), InvalidUse, "a length of at least 1");
    assert_fails(gru.forward(&x.select(0, 0)?, None), InvalidUse, "[length, batch, 3]");
    assert_fails(gru.forward(&x, Some(&x)), InvalidUse, "is not [1, 2, 2]");
    assert_fails(MultiheadAttention::new(8, 0, &device), InvalidUse, "0 heads");
    let projections = [linear(8, 8)?, linear(8, 6)?, linear(8, 6)?, linear(8, 8)?];
    assert_fails(MultiheadAttention::from_projections(projections, 4), InvalidUse, "divides 4");

    // A refused batch leaves the running statistics as they were.
    let norm = BatchNorm::new(3, &device)?;
    assert_fails(norm.forward(&x.select(0, 0)?.slice(0, ..1)?), InvalidUse, "several values");
    assert_eq!(norm.named_parameters()[3].1.value().to_vec::<f32>()?, [1.0; 3]);
    Ok(())
}
