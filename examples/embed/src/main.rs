//! Prints the embedding of each sentence that is given, from all-MiniLM-L6-v2, a small BERT.

use teletensor::models::Repository;
use teletensor::nn::{Embedding, LayerNorm, Linear, LoadOptions, Module, MultiheadAttention};
use teletensor::{AttentionOptions, DType, Device, Result, Tensor};

const WIDTH: usize = 384;
const EPS: f64 = 1e-12;

#[derive(Module)]
struct Layer {
    attention: MultiheadAttention,
    #[module(rename = "attention.output.LayerNorm")]
    attention_norm: LayerNorm,
    #[module(rename = "intermediate.dense")]
    up: Linear,
    #[module(rename = "output.dense")]
    down: Linear,
    #[module(rename = "output.LayerNorm")]
    output_norm: LayerNorm,
}

#[derive(Module)]
struct Bert {
    word_embeddings: Embedding,
    position_embeddings: Embedding,
    token_type_embeddings: Embedding,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
    #[module(rename = "encoder.layer")]
    layers: Vec<Layer>,
}

fn main() -> Result<()> {
    let device = &Device::from_env()?;
    let layer = |_| {
        Ok(Layer {
            attention: MultiheadAttention::new(WIDTH, 12, device)?,
            attention_norm: LayerNorm::new(WIDTH, EPS, device)?,
            up: Linear::new(WIDTH, 4 * WIDTH, device)?,
            down: Linear::new(4 * WIDTH, WIDTH, device)?,
            output_norm: LayerNorm::new(WIDTH, EPS, device)?,
        })
    };
    let bert = Bert {
        word_embeddings: Embedding::new(30_522, WIDTH, device)?,
        position_embeddings: Embedding::new(512, WIDTH, device)?,
        token_type_embeddings: Embedding::new(2, WIDTH, device)?,
        norm: LayerNorm::new(WIDTH, EPS, device)?,
        layers: (0..6).map(layer).collect::<Result<_>>()?,
    };
    let repository = Repository::open("sentence-transformers/all-MiniLM-L6-v2")?;
    let options = LoadOptions::default().strip_prefix("embeddings.").ignore("pooler.");
    let options = options.rename("self.", "").rename("attention.output.dense", "attention.out");
    bert.load_state_dict_with(&repository.weights()?, &options)?;

    let sentences: Vec<String> = std::env::args().skip(1).collect();
    let (ids, mask) = repository.tokenizer()?.encode_batch(&sentences, device)?;
    let positions = Tensor::arange(0, ids.size(1)?, 1, DType::I32, device)?;
    let x = bert.word_embeddings.forward(&ids)? + bert.position_embeddings.forward(&positions)?;
    let x = x? + bert.token_type_embeddings.forward(&ids.zeros_like()?)?;
    let mut x = bert.norm.forward(&x?)?;
    let keys = mask.unsqueeze(1)?.unsqueeze(1)?;
    for layer in &bert.layers {
        let attended = layer.attention.forward(&x, &x, AttentionOptions::default().mask(&keys))?;
        x = layer.attention_norm.forward(&x.add(&attended)?)?;
        let hidden = layer.up.forward(&x)?.gelu()?;
        x = layer.output_norm.forward(&x.add(&layer.down.forward(&hidden)?)?)?;
    }
    let weights = mask.to_dtype(DType::F32)?.unsqueeze(2)?;
    let mean = x.mul(&weights)?.sum_dim(1, false)?.div(&weights.sum_dim(1, false)?)?;
    for embedding in mean.div(&mean.norm(2.0, 1, true)?)?.to_vec::<f32>()?.chunks(WIDTH) {
        println!("{embedding:?}");
    }
    Ok(())
}
