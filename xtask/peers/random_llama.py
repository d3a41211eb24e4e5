"""`random_llama.py TARGET` writes random weights in the shapes of Llama 3.2 1B, as a Q4_K_M GGUF.

Quantizing a billion values takes minutes, so the blocks themselves are drawn.
"""

import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

LAYERS, HIDDEN, MLP, HEADS, KV_HEADS, VOCABULARY = 16, 2048, 8192, 32, 8, 128_256
Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K
RANDOM = np.random.default_rng(0)


def f16_bytes(*values: float) -> Any:
    return np.array(values, np.float16).view(np.uint8)


def add_matrix(writer: Any, name: str, shape: tuple[int, int], kind: Any, gain: float = 1) -> None:
    """Adds a matrix with a mean near 0, which multiplies the RMS of its input by `gain`."""
    rows, columns = shape
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = RANDOM.integers(0, 256, (rows * columns // values, size), np.uint8)
    deviation = gain / columns**0.5
    if kind == Q4_K:
        # A value is d * scale * q - dmin * min. Each min is its scale, which centres q on 7.5.
        d = deviation / (36.5 * 4.6)  # The RMS of a 6-bit scale, and of the centred q.
        blocks[:, :4] = f16_bytes(d, 7.5 * d)
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    else:
        blocks[:, -2:] = f16_bytes(deviation / (74 * 18.5))  # Of an 8-bit scale, and a 6-bit q.
    writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)


def add_norm(writer: Any, name: str) -> None:
    writer.add_tensor(f"{name}.weight", RANDOM.normal(1, 0.1, HIDDEN).astype(np.float32))


def add_weights(writer: Any) -> None:
    # It is the head too, and logits of this spread have a clear best.
    add_matrix(writer, "token_embd", (VOCABULARY, HIDDEN), Q6_K, gain=2)
    add_norm(writer, "output_norm")
    keys = HIDDEN // HEADS * KV_HEADS
    for layer in range(LAYERS):
        # Q4_K_M has more bits in the first and last eighth of the layers, and each third between.
        eighth = LAYERS // 8
        has_more_bits = not eighth <= layer < 7 * eighth or (layer - eighth) % 3 == 2
        finer = Q6_K if has_more_bits else Q4_K
        for name in ("attn_norm", "ffn_norm"):
            add_norm(writer, f"blk.{layer}.{name}")
        for name, shape, kind in (
            ("attn_q", (HIDDEN, HIDDEN), Q4_K),
            ("attn_k", (keys, HIDDEN), Q4_K),
            ("attn_v", (keys, HIDDEN), finer),
            ("attn_output", (HIDDEN, HIDDEN), Q4_K),
            ("ffn_gate", (MLP, HIDDEN), Q4_K),
            ("ffn_up", (MLP, HIDDEN), Q4_K),
            ("ffn_down", (HIDDEN, MLP), finer),
        ):
            add_matrix(writer, f"blk.{layer}.{name}", shape, kind)


def add_tokenizer(writer: Any) -> None:
    """The bytes, one merge, and fillers. The benchmarks give token ids."""
    tokens = [*gguf.vocab.bytes_to_unicode().values(), "ab"]
    tokens += [f"word{id}" for id in range(len(tokens), VOCABULARY - 2)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*tokens, "<s>", "</s>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(VOCABULARY - 2)
    writer.add_eos_token_id(VOCABULARY - 1)


def main(target: Path) -> None:
    draft = target.with_suffix(".draft")
    writer = gguf.GGUFWriter(draft, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(LAYERS)
    writer.add_context_length(2048)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(MLP)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500_000.0)
    writer.add_rope_dimension_count(HIDDEN // HEADS)
    writer.add_vocab_size(VOCABULARY)
    add_tokenizer(writer)
    add_weights(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.replace(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
