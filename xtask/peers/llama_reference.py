"""What llama.cpp makes of a GGUF file: the ids of a text, and the logits of ids.

`llama_reference.py FILE TEXT_FILE...` prints the ids and the perplexity of each text, as JSON.
"""

import ctypes
import json
import sys
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

# The most tokens of a text whose perplexity is taken.
LENGTH = 1024


class Reference:
    def __init__(self, path: Path, vocab_only: bool = False) -> None:
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_default_params()
        settings.vocab_only = vocab_only
        # The plain kernels: those for AMX end the process in some virtual machines.
        settings.use_extra_bufts = False
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {path}")
        self.vocab = llama_cpp.llama_model_get_vocab(self.model)

    def ids(self, text: str) -> list[int]:
        """With the special tokens around the text, and those in it."""
        data = text.encode()
        room = 3 * len(data) + 8
        ids = (ctypes.c_int32 * room)()
        count = llama_cpp.llama_tokenize(self.vocab, data, len(data), ids, room, True, True)
        return ids[:count]

    def stop_tokens(self) -> list[int]:
        every = range(llama_cpp.llama_vocab_n_tokens(self.vocab))
        return [id for id in every if llama_cpp.llama_vocab_is_eog(self.vocab, id)]

    def logits(self, ids: list[int], cache: str = "F16") -> Any:
        """A row for each of `ids`, with a KV cache of that type."""
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = len(ids)
        settings.n_threads = settings.n_threads_batch = 1
        settings.type_k = settings.type_v = gguf.GGMLQuantizationType[cache]
        if cache == "F32":
            # Flash attention would round the cache to f16.
            settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        context = llama_cpp.llama_init_from_model(self.model, settings)
        batch = llama_cpp.llama_batch_init(len(ids), 0, 1)
        batch.n_tokens = len(ids)
        for at, id in enumerate(ids):
            batch.token[at], batch.pos[at], batch.logits[at] = id, at, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        if llama_cpp.llama_decode(context, batch) != 0:
            raise RuntimeError("llama.cpp cannot run the model")
        shape = (len(ids), llama_cpp.llama_vocab_n_tokens(self.vocab))
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape).copy()
        llama_cpp.llama_batch_free(batch)
        llama_cpp.llama_free(context)
        return logits

    def perplexity(self, ids: list[int]) -> float:
        logits = self.logits(ids)[:-1]
        logits -= logits.max(1, keepdims=True)
        losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]]
        return float(np.exp(losses.mean()))


def main(model: Path, *texts: Path) -> None:
    reference = Reference(model)
    results = []
    for text in texts:
        ids = reference.ids(text.read_text(encoding="utf-8"))
        results.append({"ids": ids, "perplexity": reference.perplexity(ids[:LENGTH])})
    print(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
