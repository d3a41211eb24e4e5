//! all-MiniLM-L6-v2, a small BERT that embeds sentences.

use teletensor::nn::{
    Embedding, LayerNorm, Linear, LoadOptions, Module, MultiheadAttention, WeightFiles,
};
use teletensor::{AttentionOptions, DType, Device, Result, Tensor};

use crate::hub::locate;

pub const ENCODER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const WIDTH: usize = 384;
const EPS: f64 = 1e-12;

/// The end of the feed-forward network.
#[derive(Module)]
struct Output {
    dense: Linear,
    #[module(rename = "LayerNorm")]
    norm: LayerNorm,
}

#[derive(Module)]
struct Block {
    attention: MultiheadAttention,
    #[module(rename = "attention.output.LayerNorm")]
    attention_norm: LayerNorm,
    #[module(rename = "intermediate.dense")]
    intermediate: Linear,
    output: Output,
}

impl Block {
    fn new(device: &Device) -> Result<Self> {
        let names = ["self.query", "self.key", "self.value", "output.dense"];
        Ok(Self {
            attention: MultiheadAttention::new(WIDTH, 12, device)?.with_names(names),
            attention_norm: LayerNorm::new(WIDTH, EPS, device)?,
            intermediate: Linear::new(WIDTH, 4 * WIDTH, device)?,
            output: Output {
                dense: Linear::new(4 * WIDTH, WIDTH, device)?,
                norm: LayerNorm::new(WIDTH, EPS, device)?,
            },
        })
    }

    fn forward(&self, x: &Tensor, key_mask: &Tensor) -> Result<Tensor> {
        let attended = self.attention.forward(x, x, AttentionOptions::default().mask(key_mask))?;
        let x = self.attention_norm.forward(&attended.add(x)?)?;
        let hidden = self.intermediate.forward(&x)?.gelu()?;
        self.output.norm.forward(&self.output.dense.forward(&hidden)?.add(&x)?)
    }
}

#[derive(Module)]
pub struct Bert {
    #[module(rename = "embeddings.word_embeddings")]
    words: Embedding,
    #[module(rename = "embeddings.position_embeddings")]
    positions: Embedding,
    #[module(rename = "embeddings.token_type_embeddings")]
    token_types: Embedding,
    #[module(rename = "embeddings.LayerNorm")]
    norm: LayerNorm,
    #[module(rename = "encoder.layer")]
    blocks: Vec<Block>,
}

impl Bert {
    pub fn load(device: &Device) -> anyhow::Result<Self> {
        let bert = Self {
            words: Embedding::new(30_522, WIDTH, device)?,
            positions: Embedding::new(512, WIDTH, device)?,
            token_types: Embedding::new(2, WIDTH, device)?,
            norm: LayerNorm::new(WIDTH, EPS, device)?,
            blocks: (0..6).map(|_| Block::new(device)).collect::<Result<_>>()?,
        };
        // The server ends with the round, so its store would be written for nothing.
        let weights = WeightFiles::open(locate(ENCODER)?)?.without_store();
        bert.load_state_dict_with(&weights, &LoadOptions::default().ignore("pooler."))?;
        Ok(bert)
    }

    /// The mean of each sentence's last hidden states, over the tokens for which `mask` is true.
    pub fn embed(&self, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let positions = Tensor::arange(0, ids.size(1)?, 1, DType::I32, &ids.device())?;
        let x = self.words.forward(ids)?.add(&self.token_types.forward(&ids.zeros_like()?)?)?;
        let mut x = self.norm.forward(&x.add(&self.positions.forward(&positions)?)?)?;
        let key_mask = mask.unsqueeze(1)?.unsqueeze(1)?;
        for block in &self.blocks {
            x = block.forward(&x, &key_mask)?;
        }
        let weights = mask.to_dtype(DType::F32)?.unsqueeze(2)?;
        x.mul(&weights)?.sum_dim(1, false)?.div(&weights.sum_dim(1, false)?)
    }
}
