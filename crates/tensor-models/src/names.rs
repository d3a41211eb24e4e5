//! What a checkpoint calls its modules. A name that a family has no use for is never looked at.

use crate::parts::Layout;

#[derive(Debug)]
pub(crate) struct Names {
    /// What the names of all but the head may start with, each with the head's name. The first is
    /// transformers' own, and a checkpoint of the bare transformer has none.
    pub roots: &'static [(&'static str, &'static str)],
    /// How the layers' matrices are stored.
    pub layout: Layout,
    pub tokens: &'static str,
    pub positions: &'static str,
    pub token_types: &'static str,
    /// The norm after the last layer, or an encoder's before the first.
    pub norm: &'static str,
    /// What comes before a layer's number. The names below come after it.
    pub layer: &'static str,
    pub attention_norm: &'static str,
    /// Three matrices, or one that has all.
    pub qkv: &'static [&'static str],
    pub qk_norms: [&'static str; 2],
    pub out: &'static str,
    pub attention_out_norm: &'static str,
    pub mlp_norm: &'static str,
    /// The gate and the up projection, or one matrix that has what there is of them.
    pub up: &'static [&'static str],
    pub down: &'static str,
    pub mlp_out_norm: &'static str,
    pub router: &'static str,
    /// The experts' gate, up and down. `{}` stands for an expert's number; without it they are stacked.
    pub experts: [&'static str; 3],
}

/// Llama's in transformers, which most families keep.
pub(crate) const LLAMA: Names = Names {
    roots: &[("model.", "lm_head")],
    layout: Layout::Linear,
    tokens: "embed_tokens",
    positions: "",
    token_types: "",
    norm: "norm",
    layer: "layers.",
    attention_norm: "input_layernorm",
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    qk_norms: ["self_attn.q_norm", "self_attn.k_norm"],
    out: "self_attn.o_proj",
    attention_out_norm: "",
    mlp_norm: "post_attention_layernorm",
    up: &["mlp.gate_proj", "mlp.up_proj"],
    down: "mlp.down_proj",
    mlp_out_norm: "",
    router: "mlp.gate",
    experts: ["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj"],
};

/// Every decoder's in a GGUF file.
pub(crate) const GGUF: Names = Names {
    roots: &[("", "output")],
    layout: Layout::Linear,
    tokens: "token_embd",
    positions: "position_embd",
    token_types: "token_types",
    norm: "output_norm",
    layer: "blk.",
    attention_norm: "attn_norm",
    qkv: &["attn_q", "attn_k", "attn_v"],
    qk_norms: ["attn_q_norm", "attn_k_norm"],
    out: "attn_output",
    attention_out_norm: "post_attention_norm",
    mlp_norm: "ffn_norm",
    up: &["ffn_gate", "ffn_up"],
    down: "ffn_down",
    mlp_out_norm: "post_ffw_norm",
    router: "ffn_gate_inp",
    experts: ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"],
};

/// A GGUF decoder's that fuses its matrices, or has no gate.
pub(crate) const GGUF_FUSED: Names = Names { qkv: &["attn_qkv"], up: &["ffn_up"], ..GGUF };

pub(crate) const GGUF_ENCODER: Names = Names {
    norm: "token_embd_norm",
    attention_out_norm: "attn_output_norm",
    up: &["ffn_up"],
    mlp_out_norm: "layer_output_norm",
    ..GGUF
};
