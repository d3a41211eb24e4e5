"""Whether the resident memory of `teletensor api` and of its server is flat over many requests.

cargo xtask api-memory [REQUESTS]
"""

import contextlib
import os
import random
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
from conftest import Server
from endpoint import BERT, LLAMA, Api

CLIENTS = 16
ROUNDS = 20
# Allocators settle in these. The rest is compared in two ends, each as long.
WARM_UP_ROUNDS = 5
# Over 10,000 requests, a leak of 420 bytes for each is more than this.
MAX_GROWTH_MIB = 2.0


def send(api, number):
    """One request, of a kind that `number` picks: answered, left or refused."""
    numbers = random.Random(number)
    text = "".join(numbers.choices("abc ", k=numbers.randint(1, 60)))
    options = {"model": "tiny", "max_tokens": numbers.randint(1, 12), "seed": number}
    chat = {"messages": [{"role": "user", "content": text}], **options}
    path, body, status = [
        ("chat/completions", chat, 200),
        ("chat/completions", chat | {"stream": True, "logprobs": True, "stop": "e"}, 200),
        ("chat/completions", chat | {"stream": True, "max_tokens": 100}, 200),
        ("completions", {"prompt": text, "n": 2, "presence_penalty": 1, **options}, 200),
        ("completions", {"prompt": text * 200, **options}, 400),
        ("embeddings", {"input": ["a" + text[:4], "sky"]}, 200),
    ][number % 6]
    with api.http.stream("POST", f"/v1/{path}", json=body) as response:
        assert response.status_code == status, response.read()
        if body.get("max_tokens") != 100:
            assert status != 200 or b'"error"' not in response.read()


def measure(requests, show=lambda line: None):
    """For the endpoint and for the server, the resident MiB after each round."""
    with contextlib.ExitStack() as stack:
        server = Server()
        stack.callback(server.stop)
        # A cache's pages are resident only once used, so it is one that fills during the warm-up.
        flags = ["--device", server.spec, "--embedding-model", BERT, "--cache-tokens", "2048"]
        api = stack.enter_context(Api(LLAMA, *flags))
        threads = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        processes = {"api": api.process, "server": server.process}
        samples = {name: [] for name in processes}
        for index in range(ROUNDS):
            numbers = range(index * requests // ROUNDS, (index + 1) * requests // ROUNDS)
            list(threads.map(lambda number: send(api, number), numbers))
            api.wait_for(requests_running=0, requests_waiting=0, cache_tokens_used=0)
            for name, process in processes.items():
                samples[name].append(psutil.Process(process.pid).memory_info().rss / 2**20)
            sizes = ", ".join(f"{name} {sizes[-1]:.1f} MiB" for name, sizes in samples.items())
            show(f"after {numbers.stop} requests: {sizes}")
    return samples


def growth(sizes):
    early = sizes[WARM_UP_ROUNDS : 2 * WARM_UP_ROUNDS]
    return statistics.median(sizes[-WARM_UP_ROUNDS:]) - statistics.median(early)


def is_flat(samples):
    grown = {name: growth(sizes) for name, sizes in samples.items()}
    print(", ".join(f"{name} grew by {size:.2f} MiB" for name, size in grown.items()))
    return max(grown.values()) <= MAX_GROWTH_MIB


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["TELETENSOR_HOME"] = home
        samples = measure(int(sys.argv[1]) if sys.argv[1:] else 10_000, show=print)
    sys.exit(0 if is_flat(samples) else f"that is more than {MAX_GROWTH_MIB} MiB")
