"""Writes a Llama checkpoint as a GGUF file, laid out as llama.cpp's converter does.

`gguf_files.py MODEL_FOLDER TARGET FORM`, with a form such as `bf16`, `q8_0` or `q4_k_m`.
"""

import ctypes
import json
import sys
from pathlib import Path
from typing import Any

import gguf

# The gguf package writes these. llama.cpp's quantizer makes the others, and chooses a block format
# for each tensor.
PLAIN_FORMS = ("f32", "f16", "bf16", "q8_0")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError("only a Llama without rope scaling is written")
    for add, key in (
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_vocab_size, "vocab_size"),
    ):
        add(config[key])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    steps = [step["type"] for step in tokenizer["pre_tokenizer"].get("pretokenizers", [])]
    if steps != ["Digits", "ByteLevel"]:
        raise ValueError("only SmolLM's pre-tokenizer is written")
    tokens = {id: (text, gguf.TokenType.NORMAL) for text, id in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        tokens[token["id"]] = (token["content"], kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokens[id][0] for id in range(len(tokens))])
    writer.add_token_types([tokens[id][1] for id in range(len(tokens))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def write_plain(folder: Path, target: Path, form: str) -> None:
    from safetensors.torch import load_file

    config = read_json(folder / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if form == "f32" else f"MOSTLY_{form.upper()}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_shape(writer, config)
    add_tokenizer(writer, folder)
    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbours, and transformers the two halves of a head.
            tensor = tensor.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType[form.upper() if tensor.ndim > 1 else "F32"]
        data = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(renamed.get_name(name, [".weight", ".bias"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, target: Path, form: str) -> None:
    """Runs llama.cpp's quantizer on a GGUF file of floats."""
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = gguf.LlamaFileType[f"MOSTLY_{form.upper()}"]
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)) != 0:
        raise RuntimeError(f"llama.cpp cannot quantize {source} to {form}")


def convert(folder: Path, target: Path, form: str) -> None:
    """Writes the checkpoint in `folder`, with its tokenizer. `target` appears whole or not at all."""
    draft = target.with_suffix(".draft")
    if form in PLAIN_FORMS:
        write_plain(folder, draft, form)
    else:
        floats = target.with_suffix(".floats")
        write_plain(folder, floats, "bf16")
        quantize(floats, draft, form)
        floats.unlink()
    draft.replace(target)


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
