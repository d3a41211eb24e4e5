"""llama.cpp in one process. `llama_peer.py WORKLOAD FILE.gguf [JOB]` prints lines of `row figure`.

The workload `llm-job` comes with its job, as JSON: the prompts of each of its `runs`, and our `answers`
to those of the last. llama.cpp generates as many tokens, and then checks both sides' answers.
"""

import ctypes
import json
import sys
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from timing import THREADS, median_seconds

# How far below the best logit a greedy token's may be. The two sides round activations differently,
# which moves a logit by about 0.1. A token that a wrong kernel chooses is 5 or more below.
MARGIN = 1.0


class Llama:
    """A model with a cache for `sequences` of `context` tokens, and llama.cpp's other defaults."""

    def __init__(
        self, path: Path, context: int = 512, sequences: int = 1, repacks: bool = True
    ) -> None:
        llama_cpp.llama_backend_init()
        loading = llama_cpp.llama_model_default_params()
        loading.use_extra_bufts = repacks
        model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        settings = llama_cpp.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.n_ctx, settings.n_seq_max = context * sequences, sequences
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.memory = llama_cpp.llama_get_memory(self.context)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.batch = llama_cpp.llama_batch_init(settings.n_ctx, 0, 1)

    def step(self, pieces: list[list[int]], positions: list[int], outputs: int = 1) -> Any:
        """Adds a piece to each sequence, and gives the logits after its last `outputs` tokens."""
        batch, row = self.batch, 0
        for sequence, (piece, start) in enumerate(zip(pieces, positions, strict=True)):
            for offset, token in enumerate(piece):
                batch.token[row], batch.pos[row] = token, start + offset
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = offset >= len(piece) - outputs
                row += 1
        batch.n_tokens = row
        assert llama_cpp.llama_decode(self.context, batch) == 0
        shape = (len(pieces) * outputs, self.vocabulary)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape)

    def greedy(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        llama_cpp.llama_memory_clear(self.memory, False)
        steps = [self.step(prompts, [0] * len(prompts)).argmax(1).tolist()]
        for made in range(count - 1):
            positions = [len(prompt) + made for prompt in prompts]
            steps.append(self.step([[id] for id in steps[-1]], positions).argmax(1).tolist())
        return [list(answer) for answer in zip(*steps, strict=True)]

    def check(self, prompt: list[int], answer: list[int]) -> None:
        llama_cpp.llama_memory_clear(self.memory, False)
        logits = self.step([prompt + answer[:-1]], [0], len(answer))
        gap = (logits.max(1) - logits[range(len(answer)), answer]).max()
        assert gap < MARGIN, f"a token of {answer} is {gap} below the best logit"


def time_job(path: Path, runs: list[list[list[int]]], answers: list[list[int]]) -> float:
    """The median seconds of the runs after the first, with weights repacked or not: the faster."""

    def timed(repacks: bool) -> float:
        llama = Llama(path, sequences=len(answers), repacks=repacks)
        waiting, own = iter(runs), []
        seconds = median_seconds(
            len(runs) - 1, lambda: own.append(llama.greedy(next(waiting), len(answers[0])))
        )
        for prompt, ours, theirs in zip(runs[-1], answers, own[-1], strict=True):
            llama.check(prompt, ours)
            if theirs != ours:
                llama.check(prompt, theirs)
        return seconds

    return min(timed(repacks=True), timed(repacks=False))


def tokens_per_second(workload: str, path: Path) -> float:
    is_late = workload == "decode-2048"
    llama = Llama(path, 2048 if is_late else 512)
    context = llama.context
    steps, width = (64, 1) if workload.startswith("decode") else (1, 128)
    tokens = (ctypes.c_int32 * width)(*range(100, 100 + width))
    past = 2048 - steps if is_late else 0
    if is_late:
        llama.step([list(range(100, 100 + past))], [0])

    def run() -> None:
        assert llama_cpp.llama_memory_seq_rm(llama.memory, 0, past, -1)
        for _ in range(steps):
            status = llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, width))
            assert status == 0 and llama_cpp.llama_get_logits(context)

    return steps * width / median_seconds(5, run)


def main(workload: str, path: Path) -> None:
    if workload == "llm-job":
        print("seconds", time_job(path, **json.loads(sys.argv[3])))
    else:
        print(workload, tokens_per_second(workload, path))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
