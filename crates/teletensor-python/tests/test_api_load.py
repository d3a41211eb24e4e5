"""`teletensor api` with many clients, clients that leave, and servers that go away."""

import contextlib
import itertools
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import api_memory
import openai
import pytest
import scripted_model
from endpoint import COMMAND, LLAMA, Api
from links import Link

GREEDY = {"temperature": 0, "logprobs": 2, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return scripted_model.write(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def alone(environment):
    """Prompts of mixed lengths, some with one prefix, and the logprobs that each gets alone."""
    numbers = random.Random(0)
    prefix = numbers.choices(range(2, 258), k=40)
    with Api(LLAMA, "--activations", "f32") as api:
        answers = []
        for index in range(32):
            own = numbers.choices(range(2, 258), k=numbers.randint(1, 45))
            prompt = prefix + own if index % 3 == 0 else own
            answer = api.complete(prompt, max_tokens=numbers.randint(4, 40), **GREEDY)
            answers.append((prompt, answer.choices[0].logprobs))
    return answers


def ask_together(api, alone):
    """Sends them all at once. Each fourth leaves after three tokens."""

    def ask(index):
        prompt, expected = alone[index]
        wanted = 3 if index % 4 == 1 else len(expected.tokens)
        tokens, logprobs = [], []
        with api.complete(prompt, max_tokens=len(expected.tokens), stream=True, **GREEDY) as stream:
            for chunk in stream:
                tokens += chunk.choices[0].logprobs.tokens
                logprobs += chunk.choices[0].logprobs.token_logprobs
                if len(tokens) == wanted and not chunk.choices[0].finish_reason:
                    break
        assert len(tokens) == wanted
        gaps = [max(top.values()) - min(top.values()) for top in expected.top_logprobs[:wanted]]
        clear = next((step for step, gap in enumerate(gaps) if gap < 1e-3), wanted)
        assert tokens[:clear] == expected.tokens[:clear]
        assert logprobs[:clear] == pytest.approx(expected.token_logprobs[:clear], abs=1e-3)
        return clear

    with ThreadPoolExecutor(len(alone)) as threads:
        assert sum(threads.map(ask, range(len(alone)))) > 400
    return api.wait_for(requests_running=0, requests_waiting=0, cache_tokens_used=0)


@pytest.mark.parametrize("cache", [[], ["--cache-tokens", "384"]], ids=["roomy", "tight"])
def test_each_of_32_requests_gets_the_tokens_that_it_gets_alone(server, alone, cache):
    # The delay keeps the first from ending before the last has come.
    with Link(server.spec, delay=0.01) as link, Api(LLAMA, "--device", link.spec, *cache) as api:
        metrics = ask_together(api, alone)
        assert metrics["steps_total"] < metrics["generated_tokens_total"], "nothing was batched"


@pytest.mark.parametrize("servers", [1, 2])
def test_they_get_them_while_the_links_are_cut_again_and_again(start_server, alone, servers):
    with contextlib.ExitStack() as stack:
        specs = [start_server().spec for _ in range(servers)]
        links = [stack.enter_context(Link(it, delay=0.002, cut_every=0.25)) for it in specs]
        flags = [word for link in links for word in ["--device", link.spec]]
        api = stack.enter_context(Api(LLAMA, *flags))
        enough = [link.counts()["cuts"] + 10 for link in links]
        while any(link.counts()["cuts"] < cuts for link, cuts in zip(links, enough, strict=True)):
            ask_together(api, alone)


def test_a_full_queue_gets_429_and_a_client_that_leaves_frees_its_place(environment, scripted):
    with Api(scripted, "--max-batch", "1", "--max-queue", "1") as api:
        with pytest.raises(openai.BadRequestError, match="more than the queue holds"):
            api.chat("@hello", n=3)
        running = api.chat("@again", stream=True)
        api.wait_for(requests_running=1)
        waiting = api.chat("@hello", stream=True)
        with pytest.raises(openai.RateLimitError) as refusal:
            api.chat("@hello")
        assert refusal.value.response.headers["Retry-After"] == "1"
        running.close()
        assert "".join(it.choices[0].delta.content or "" for it in waiting) == "Hello, world! Bye"

        with pytest.raises(openai.APITimeoutError):
            api.chat("@again", timeout=0.2)
        metrics = api.wait_for(requests_running=0, cache_tokens_used=0)
        assert metrics["generated_tokens_total"] < 30_000, "an answer went on to its end"
        assert metrics['responses_total{status="429"}'] == 1


def test_a_request_that_fails_touches_no_other(environment, scripted):
    with Api(scripted) as api, api.chat("@again", stream=True) as other:
        with pytest.raises(openai.InternalServerError, match="NaN"):
            api.chat("@fail")
        shown = ""
        with pytest.raises(openai.APIError, match="NaN"):
            for chunk in api.chat("@fail", stream=True):
                shown += chunk.choices[0].delta.content
        assert shown == "So far so good"
        assert api.chat("@hello").choices[0].message.content == "Hello, world! Bye"
        # Some of these are generated only now.
        later = itertools.islice(other, 1, api.metrics()["generated_tokens_total"] + 100)
        assert {chunk.choices[0].delta.content for chunk in later} == {"more "}


def test_after_a_server_restarts_the_model_is_loaded_again(start_server, scripted):
    first = start_server()
    with Api(scripted, "--device", first.spec) as api:
        stream = api.chat("@again", stream=True)
        api.wait_for(requests_running=1)
        first.stop()
        api.wait_for(ready=0)
        assert api.http.get("/healthz").status_code == 503
        with pytest.raises(openai.InternalServerError) as refusal:
            api.chat("@hello")
        assert (refusal.value.status_code, refusal.value.response.headers["Retry-After"]) == (
            503,
            "2",
        )

        address = urlsplit(first.spec).netloc
        second = start_server("--listen", address)
        with pytest.raises(openai.APIError, match="the model is unavailable"):
            list(stream)
        api.wait_for(ready=1)
        assert api.chat("@hello").choices[0].message.content == "Hello, world! Bye"

        # A server that drains waits for its sessions, and this idle one does not hold it up.
        second.process.terminate()
        assert second.process.wait(timeout=20) == 0
        start_server("--listen", address)
        api.wait_for(ready=1)
        assert api.http.get("/healthz").status_code == 200
        assert api.chat("@hello").choices[0].message.content == "Hello, world! Bye"


def test_sigterm_lets_an_answer_finish_and_ctrl_c_does_not_wait(server, scripted):
    with Link(server.spec, delay=0.1) as link, Api(scripted, "--device", link.spec) as api:
        stream = api.chat("@hello", stream=True)
        api.process.terminate()
        assert "".join(it.choices[0].delta.content or "" for it in stream) == "Hello, world! Bye"
        assert api.process.wait() == 0
    with Api(scripted) as api, api.chat("@again", stream=True):
        api.process.send_signal(signal.SIGINT)
        assert api.process.wait() == 0
        assert "panicked" not in api.log()


def test_neither_command_leaves_its_session_on_the_server(start_server, scripted):
    server = start_server()
    device = ["--device", server.spec]
    subprocess.run([*COMMAND, "run", scripted, "@hello", *device], input=b"", check=True)
    with Api(scripted, *device) as api, api.chat("@again", stream=True):
        api.process.send_signal(signal.SIGINT)
        assert api.process.wait() == 0
    # A server that drains would wait for one.
    server.process.terminate()
    assert server.process.wait(timeout=20) == 0


def test_memory_is_flat_over_a_sample_of_requests(environment):
    assert api_memory.is_flat(api_memory.measure(600))
