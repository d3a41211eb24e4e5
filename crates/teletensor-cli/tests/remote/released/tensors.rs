//! That release's samples on tensors, training and weights, on a server's device.
#![allow(clippy::redundant_closure, reason = "a sample shows what its closure is given")]

use std::ops::Range;

use teletensor::nn::*;
use teletensor::*;
use tensor_testkit::{Server, Transport};

use super::{Outcome, served};
use crate::block_on;

#[test]
#[rustfmt::skip]
fn quantized_weights() -> Outcome {
    let (_server, device) = served();
    let format = Quantization::Q8_0;
    // With 127 as a block's largest value, its scale is 1 and nothing is rounded.
    let values = Vec::from_iter((0..64).map(|i| if i < 32 { 127f32 } else { -127. }));
    let weight = Tensor::from_vec(values, [2, 32], &device)?;
    let x = Tensor::full([1, 32], 127, DType::F32, &device)?;
    let ids = Tensor::from_vec(vec![1i64], [1], &device)?;

    // From docs/tensors.md:
    let blocks = weight.quantize(format)?;                   // or WeightFiles::load_quantized, which sends only the blocks
    let y = x.matmul_quantized(&blocks, format)?;            // [..., in] by [out, in]; x may have a gradient
    let rows = blocks.index_select(0, &ids)?.dequantize(format)?;
    // End.

    assert_eq!(y.to_vec::<f32>()?, [516_128., -516_128.]);
    assert_eq!(rows.to_vec::<f32>()?, [-127.; 32]);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_queued_read() -> Outcome {
    let (_server, device) = served();
    let y = Tensor::zeros([2], DType::F32, &device)?;
    let (values, z) = block_on(async {
        // From docs/tensors.md:
        let next = y.to_vec_async::<f32>();   // queued now
        let z = y.exp()?;                     // more work leaves behind it
        let values = next.await?;             // or next.wait(), with .timeout(…) before either
        // End.
        Outcome::Ok((values, z))
    })?;
    assert_eq!(values, [0., 0.]);
    assert_eq!(z.to_vec::<f32>()?, [1., 1.]);
    Ok(())
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor) {
    let error = found.sub(expected).and_then(|it| it.abs()?.max()?.item::<f32>()).unwrap();
    assert!(error < 1e-5, "{found} is not {expected}");
}

#[test]
fn a_gradient() -> Outcome {
    let (_server, device) = served();
    let x = Tensor::ones([1, 4], DType::F32, &device)?;

    // From docs/training.md:
    let w = Tensor::randn([4, 2], DType::F32, &device)?.require_grad()?;
    x.matmul(&w)?.square()?.mean()?.backward()?;
    let gradient = w.grad();
    // End.

    // The loss is half the sum of the squares of the two column sums.
    assert_close(&gradient.unwrap(), &w.detach().sum_dim(0, true)?);
    Ok(())
}

#[test]
fn a_training_loop() -> Outcome {
    let (_server, device) = served();
    let x = Tensor::randn([4, 16], DType::F32, &device)?;
    let labels = Tensor::from_vec(vec![2i64, 0, 3, 1], [4], &device)?;

    // From docs/training.md:
    let model = vec![Linear::new(16, 32, &device)?, Linear::new(32, 4, &device)?];
    let mut optimizer = AdamW::new(model.named_parameters(), 1e-3)?;
    for step in 0..1000 {
        let logits = model[1].forward(&model[0].forward(&x)?.relu()?)?;
        cross_entropy(&logits, &labels, None)?.backward()?;
        optimizer.set_learning_rate(Schedule::cosine(1e-3, 1000).with_warmup(50).at(step))?;
        optimizer.step()?;
    }
    // End.

    let logits = model[1].forward(&model[0].forward(&x)?.relu()?)?;
    let loss = cross_entropy(&logits, &labels, None)?.item::<f32>()?;
    assert!(loss < 0.1, "{loss}");
    Ok(())
}

#[test]
#[rustfmt::skip]
fn data_parallel_training() -> Outcome {
    /// The mean output for inputs that are the rows' numbers.
    fn mean_loss(replica: &Linear, rows: Range<usize>) -> Result<Tensor> {
        let device = replica.named_parameters()[0].1.value().device();
        let x = Tensor::arange(rows.start, rows.end, 1, DType::F32, &device)?;
        replica.forward(&x.reshape([rows.len(), 1])?)?.mean()
    }
    let servers = [served(), served()];
    let batch_size = 5;
    let mut replicas = Vec::new();
    let mut optimizers = Vec::new();
    for (weight, (_, device)) in [3, 7].into_iter().zip(&servers) {
        let weight = Parameter::new(&Tensor::full([1, 1], weight, DType::F32, device)?)?;
        let replica = Linear::from_parameters(weight, None)?;
        optimizers.push(Sgd::new(replica.named_parameters(), 0.5, 0.0)?);
        replicas.push(replica);
    }

    // From docs/training.md:
    let parallel = DataParallel::new(replicas)?;   // all get the first one's weights
    let loss = parallel.backward(batch_size, |replica, rows| mean_loss(replica, rows))?;
    optimizers.iter_mut().try_for_each(|optimizer| optimizer.step())?;   // one for each replica
    // End.

    // The mean input is 2, which is also the gradient.
    assert!((loss.item::<f32>()? - 6.0).abs() < 1e-5);
    for replica in parallel.replicas() {
        let weight = replica.named_parameters()[0].1.value().detach();
        assert_close(&weight, &weight.full_like(2)?);
    }
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_loader_of_ones_own() -> Outcome {
    /// Every value is 1 in `f16`.
    fn read_at(offset: u64, bytes: &mut [u8]) -> std::io::Result<()> {
        for (place, byte) in (offset..).zip(bytes) {
            *byte = [0x00, 0x3c][place as usize % 2];
        }
        Ok(())
    }
    let (server, device) = served();
    let rows = 2;
    let columns = 3;
    let all_weights = vec![WeightData::new([rows, columns], DType::F16, read_at)?];

    // From docs/weight-store.md:
    let weight = WeightData::new([rows, columns], DType::F16, move |offset, bytes| read_at(offset, bytes))?;
    device.offer_weights(&all_weights)?;   // optional: one round trip for all, in place of one for each
    let tensor = Tensor::from_weights(&[weight], DType::F16, &device)?;
    // End.

    assert_eq!(tensor.to_dtype(DType::F32)?.to_vec::<f32>()?, [1.; 6]);
    tensor_testkit::eventually("it is stored", || server.status().store_used_bytes > 0);
    Ok(())
}

#[test]
fn a_published_checkpoint() -> Outcome {
    let store = crate::formats::released_store();
    let server = Server::start(Transport::Ws, &["--store", store.path().to_str().unwrap()]);
    let device = server.connect();
    let name = "everyones";

    // From docs/weight-store.md:
    if let Some(published) = device.published(name)? {
        let config = published.read("config.json")?;
        let weights = WeightFiles::from_data(name, published.tensors());
        // End, but for the closing brace.
        assert_eq!(config, br#"{"model_type":"gpt2"}"#);
        assert_eq!(weights.load("a", &device)?.to_vec::<f32>()?, [1., 2., 3., 4., 5., 6.]);
        return Ok(());
    }
    panic!("{name} is not published");
}
