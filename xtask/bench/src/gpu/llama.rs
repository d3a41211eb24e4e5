//! Checkpoints of random weights in real models' shapes, for a machine with no network.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;
use teletensor::models::unstable::Checkpoint;
use teletensor::nn::save_safetensors_with;
use teletensor::{DType, Device, Quantization, Tensor, TensorSpec};
use tempfile::TempDir;

/// The relative error of logits whose activations may be `bf16`. A wrong kernel gives about 1.
pub const HALF_PRECISION_TOLERANCE: f32 = 0.1;

/// The sizes of a Llama.
pub struct Llama {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub vocabulary: usize,
    /// Whether the head is the token embedding.
    pub is_tied: bool,
}

pub const SMOL_LM2_135M: Llama = Llama {
    layers: 30,
    hidden: 576,
    intermediate: 1536,
    heads: 9,
    kv_heads: 3,
    vocabulary: 49_152,
    is_tied: true,
};

/// `xtask/python/gpu_peer.py` has the same sizes.
pub const LLAMA_8B: Llama = Llama {
    layers: 32,
    hidden: 4096,
    intermediate: 14_336,
    heads: 32,
    kv_heads: 8,
    vocabulary: 128_256,
    is_tied: false,
};

impl Llama {
    fn layer_shapes(&self) -> [(&'static str, Vec<usize>); 9] {
        let &Self { hidden, intermediate, .. } = self;
        let keys = hidden / self.heads * self.kv_heads;
        [
            ("input_layernorm", vec![hidden]),
            ("self_attn.q_proj", vec![hidden, hidden]),
            ("self_attn.k_proj", vec![keys, hidden]),
            ("self_attn.v_proj", vec![keys, hidden]),
            ("self_attn.o_proj", vec![hidden, hidden]),
            ("post_attention_layernorm", vec![hidden]),
            ("mlp.gate_proj", vec![intermediate, hidden]),
            ("mlp.up_proj", vec![intermediate, hidden]),
            ("mlp.down_proj", vec![hidden, intermediate]),
        ]
    }

    /// The bytes of the matrices that a step of decoding reads: the layers' and the head.
    pub fn bytes_per_token(&self, format: Option<Quantization>) -> usize {
        let matrices = self.layer_shapes().into_iter().filter(|(_, shape)| shape.len() == 2);
        let in_a_layer: usize = matrices.map(|(_, shape)| shape[0] * shape[1]).sum();
        let values = self.layers * in_a_layer + self.vocabulary * self.hidden;
        match format {
            Some(format) => values / format.block_len() * format.block_bytes(),
            None => values * DType::BF16.size(),
        }
    }

    /// A temporary folder with a `bf16` checkpoint.
    pub fn write_random(&self) -> Result<TempDir> {
        let folder = tempfile::tempdir()?;
        let config = json!({
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.is_tied,
            "max_position_embeddings": 8192,
        });
        std::fs::write(folder.path().join("config.json"), config.to_string())?;

        let table = vec![self.vocabulary, self.hidden];
        let mut shapes = vec![
            ("embed_tokens".to_owned(), table.clone()),
            ("norm".to_owned(), vec![self.hidden]),
        ];
        if !self.is_tied {
            shapes.push(("lm_head".to_owned(), table));
        }
        for layer in 0..self.layers {
            for (name, shape) in self.layer_shapes() {
                shapes.push((format!("layers.{layer}.{name}"), shape));
            }
        }

        // Drawing billions of values takes minutes, so each tensor is another window on one pool.
        const STEP: usize = 1009;
        let device = Device::cpu();
        device.manual_seed(1);
        let pool_len = self.vocabulary * self.hidden + STEP * shapes.len();
        let deviation = (self.hidden as f64).sqrt().recip();
        let pool = Tensor::randn([pool_len], DType::BF16, &device)?.mul(deviation)?;
        let make = |index: usize| -> teletensor::Result<Tensor> {
            let shape = &shapes[index].1[..];
            let values = pool.narrow(0, STEP * index, shape.iter().product())?.reshape(shape)?;
            // The scale of a norm is near 1.
            if shape.len() == 1 { values.add(1.0) } else { Ok(values) }
        };
        let specs = shapes
            .iter()
            .map(|(name, shape)| (format!("{name}.weight"), TensorSpec::new(shape, DType::BF16)));
        save_safetensors_with(folder.path().join("model.safetensors"), specs, make)?;
        Ok(folder)
    }
}

/// Checks that the model in `folder`, with the options that `choose` sets, gives the CPU's logits on
/// `device`. `tolerance` bounds the norm of the difference, as a share of the logits' norm.
pub fn check_logits(
    folder: &Path,
    choose: impl Fn(Checkpoint) -> Checkpoint,
    device: &Device,
    tolerance: f32,
) -> Result<()> {
    let found = logits(choose(Checkpoint::open(folder)?), device)?;
    let expected = logits(choose(Checkpoint::open(folder)?), &Device::cpu())?;
    let difference: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    let norm: f32 = expected.iter().map(|value| value.powi(2)).sum();
    let error = (difference / norm).sqrt();
    ensure!(error < tolerance, "the logits have a relative error of {error} against the CPU's");
    Ok(())
}

/// The logits after a prompt and one more token.
fn logits(checkpoint: Checkpoint, device: &Device) -> Result<Vec<f32>> {
    let model = checkpoint.load(device)?;
    let mut state = model.start(32)?;
    let ids = Tensor::arange(100, 120, 1, DType::I32, device)?;
    model.forward(&ids, &mut state)?;
    let logits = model.forward(&ids.narrow(0, 0, 1)?, &mut state)?;
    Ok(logits.to_dtype(DType::F32)?.to_vec::<f32>()?)
}
