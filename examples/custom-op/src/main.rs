//! A server with an op of its own, a running median, and a client that calls it.

use teletensor::{
    CustomOp, CustomOpClient, DType, Device, Error, RemoteServer, Result, Tensor, TensorSpec,
};

/// What the op makes of such inputs. The server asks this before it runs the handler.
fn rule(inputs: &[TensorSpec], width: usize) -> Result<Vec<TensorSpec>> {
    match inputs {
        [x] if x.dtype() == DType::F32
            && x.shape().len() == 1
            && (1..=x.shape()[0]).contains(&width) =>
        {
            Ok(vec![TensorSpec::new([x.shape()[0] - width + 1], DType::F32)])
        }
        _ => Err(Error::invalid(format!(
            "it takes one f32 vector, no shorter than the width {width}"
        ))),
    }
}

fn running_median(device: &Device, inputs: &[Tensor], width: usize) -> Result<Vec<Tensor>> {
    let median =
        |window: &[f32]| *window.to_vec().select_nth_unstable_by(width / 2, f32::total_cmp).1;
    let medians: Vec<f32> = inputs[0].to_vec()?.windows(width).map(median).collect();
    Ok(vec![Tensor::from_slice(&medians, [medians.len()], device)?])
}

fn smooth(samples: &[f32]) -> Result<Vec<f32>> {
    let server = RemoteServer::new([Device::cpu()])
        .with_custom_op(CustomOp::new("running_median", rule, running_median))
        .with_websocket("127.0.0.1:0")
        .start()?;

    // The client needs none of the code above, only the op's name and what it makes.
    let device: Device = server.device_strings()[0].parse()?;
    let x = Tensor::from_slice(samples, [samples.len()], &device)?;
    let expected = TensorSpec::new([samples.len().saturating_sub(2)], DType::F32);
    CustomOpClient::new(&device).call("running_median", &[&x], &3usize, &[expected])?[0].to_vec()
}

fn main() -> Result<()> {
    println!("{:?}", smooth(&[1., 2., 90., 4., 5., -70., 7.])?);
    Ok(())
}

#[test]
fn the_median_removes_spikes() {
    assert_eq!(smooth(&[1., 2., 90., 4., 5., -70., 7.]), Ok(vec![2., 4., 5., 4., 5.]));
}
