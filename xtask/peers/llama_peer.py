"""llama.cpp in one process. `llama_peer.py WORKLOAD MODEL_FOLDER` prints lines of `row figure`."""

import ctypes
import json
import sys
from pathlib import Path

import llama_cpp
from timing import THREADS, median_seconds


def convert(folder: Path, target: Path, form: str) -> None:
    """Writes a Llama checkpoint as a GGUF with matrices of `form`, and no tokenizer."""
    import gguf
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_text())
    draft = target.with_suffix(".draft")
    writer = gguf.GGUFWriter(draft, "llama")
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
    writer.add_tokenizer_model("none")
    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        kind = gguf.GGMLQuantizationType[form.upper() if tensor.ndim > 1 else "F32"]
        data = gguf.quantize(tensor.float().numpy(), kind)
        writer.add_tensor(renamed.get_name(name, [".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.rename(target)


def main(workload: str, folder: Path) -> None:
    is_late = workload == "decode-2048"
    form = "bf16" if is_late else workload.partition("-")[2] or "bf16"
    path = Path(sys.prefix) / f"{folder.name}-{form}.gguf"
    if not path.exists():
        convert(folder, path, form)
    llama_cpp.llama_backend_init()
    defaults = llama_cpp.llama_model_default_params()
    model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
    settings = llama_cpp.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = THREADS
    if is_late:
        settings.n_ctx = 2048
    context = llama_cpp.llama_init_from_model(model, settings)
    steps, width = (64, 1) if workload.startswith("decode") else (1, 128)
    tokens = (ctypes.c_int32 * width)(*range(100, 100 + width))
    past = 2048 - steps if is_late else 0
    if is_late:
        prompt = (ctypes.c_int32 * past)(*range(100, 100 + past))
        assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(prompt, past)) == 0

    def run() -> None:
        assert llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, past, -1)
        for _ in range(steps):
            status = llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, width))
            assert status == 0 and llama_cpp.llama_get_logits(context)

    print(workload, steps * width / median_seconds(5, run))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
