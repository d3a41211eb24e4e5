//! torchvision's ResNet-18 and MobileNetV2, and a small CNN, with hashed weights.

use teletensor::nn::{BatchNorm, Conv2d, Layer, Linear, Module, Sequential};
use teletensor::{ConvOptions, Device, PoolOptions, Result, Tensor};

use super::hashed;

/// MobileNetV2's stages: the expansion, the channels, the blocks, and the first block's stride.
const MOBILENET_STAGES: [[usize; 4]; 7] = [
    [1, 16, 1, 1],
    [6, 24, 2, 2],
    [6, 32, 3, 2],
    [6, 64, 4, 2],
    [6, 96, 3, 1],
    [6, 160, 3, 2],
    [6, 320, 1, 1],
];

#[derive(Module)]
struct Residual {
    body: Sequential,
    shortcut: Option<Sequential>,
}

impl Layer for Residual {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let y = self.body.forward(x)?;
        match &self.shortcut {
            Some(shortcut) => y.add(&shortcut.forward(x)?),
            None => y.add(x),
        }
    }
}

fn strided(stride: usize) -> ConvOptions<2> {
    ConvOptions::default().stride([stride; 2])
}

/// A convolution that pads by half its kernel, and a batch norm.
fn conv_norm(
    inputs: usize,
    outputs: usize,
    kernel: usize,
    options: ConvOptions<2>,
    device: &Device,
) -> Result<Sequential> {
    let conv = Conv2d::new(inputs, outputs, [kernel; 2], options.padding([kernel / 2; 2]), device)?;
    Ok(Sequential::new().append(conv.without_bias()).append(BatchNorm::new(outputs, device)?))
}

fn global_average_pool(x: &Tensor) -> Result<Tensor> {
    x.adaptive_avg_pool2d([1, 1])
}

/// Ends `features` with a linear layer, and sets all weights.
fn classifier(features: Sequential, head: Linear) -> Result<Sequential> {
    let model = features.append_fn(|x| x.flatten(1, -1)).append(head);
    hashed::initialize(&model)?;
    Ok(model)
}

pub fn resnet18(device: &Device) -> Result<Sequential> {
    let pool = PoolOptions::new([3, 3]).stride([2, 2]).padding([1, 1]);
    let mut features = conv_norm(3, 64, 7, strided(2), device)?
        .append_fn(Tensor::relu)
        .append_fn(move |x| x.max_pool2d(pool));
    let mut inputs = 64;
    for outputs in [64, 64, 128, 128, 256, 256, 512, 512] {
        features = features.append(basic_block(inputs, outputs, device)?).append_fn(Tensor::relu);
        inputs = outputs;
    }
    classifier(features.append_fn(global_average_pool), Linear::new(512, 1000, device)?)
}

/// A block that adds channels also halves the image.
fn basic_block(inputs: usize, outputs: usize, device: &Device) -> Result<Residual> {
    let stride = if inputs == outputs { 1 } else { 2 };
    let first = conv_norm(inputs, outputs, 3, strided(stride), device)?;
    let second = conv_norm(outputs, outputs, 3, strided(1), device)?;
    let downsample = || conv_norm(inputs, outputs, 1, strided(stride), device);
    Ok(Residual {
        body: first.append_fn(Tensor::relu).append(second),
        shortcut: (stride > 1).then(downsample).transpose()?,
    })
}

/// It is for inference, and so has no dropout.
pub fn mobilenet_v2(device: &Device) -> Result<Sequential> {
    let mut features = conv_norm(3, 32, 3, strided(2), device)?.append_fn(Tensor::relu6);
    let mut inputs = 32;
    for [expansion, outputs, blocks, stride] in MOBILENET_STAGES {
        features = features.append(bottleneck(inputs, outputs, expansion, stride, device)?);
        for _ in 1..blocks {
            let body = bottleneck(outputs, outputs, expansion, 1, device)?;
            features = features.append(Residual { body, shortcut: None });
        }
        inputs = outputs;
    }
    let features = features
        .append(conv_norm(inputs, 1280, 1, strided(1), device)?)
        .append_fn(Tensor::relu6)
        .append_fn(global_average_pool);
    classifier(features, Linear::new(1280, 1000, device)?)
}

/// A 1×1 expansion, a depthwise convolution, and a 1×1 projection.
fn bottleneck(
    inputs: usize,
    outputs: usize,
    expansion: usize,
    stride: usize,
    device: &Device,
) -> Result<Sequential> {
    let hidden = inputs * expansion;
    let mut layers = Sequential::new();
    if expansion > 1 {
        layers = conv_norm(inputs, hidden, 1, strided(1), device)?.append_fn(Tensor::relu6);
    }
    Ok(layers
        .append(conv_norm(hidden, hidden, 3, strided(stride).groups(hidden), device)?)
        .append_fn(Tensor::relu6)
        .append(conv_norm(hidden, outputs, 1, strided(1), device)?))
}

/// For images of 32×32 in 10 classes.
pub fn small_cnn(device: &Device) -> Result<Sequential> {
    let mut features = Sequential::new();
    for (inputs, outputs) in [(3, 32), (32, 64), (64, 128)] {
        features = features
            .append(conv_norm(inputs, outputs, 3, strided(1), device)?)
            .append_fn(Tensor::relu)
            .append_fn(|x| x.max_pool2d(PoolOptions::new([2, 2])));
    }
    classifier(features, Linear::new(128 * 4 * 4, 10, device)?)
}
