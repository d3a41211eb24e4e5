"""transformers' `generate` runs ahead of its reads, and leaves no trace of it."""

import copy
import functools
import threading
from types import SimpleNamespace

import pytest
import torch
import transformers
from growth import growth
from links import Link
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from transformers.generation import BaseStreamer

import teletensor
from teletensor import _generate, _latency

PROMPT = torch.tensor([[5, 9, 12, 30]])
SIZES = {
    "vocab_size": 96,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.5,
    "eos_token_id": None,
    "pad_token_id": 0,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "sliding": lambda: transformers.MistralConfig(**SIZES, sliding_window=6),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=96, n_embd=16, n_layer=1, n_head=2, n_positions=12, initializer_range=0.5
    ),
}


def connect_through_link(server, delay):
    with Link(server.spec, delay=delay) as link:
        device = teletensor.connect(link.spec)
        _latency.round_trip(device.index)
        yield device


@pytest.fixture(scope="session")
def far(server):
    yield from connect_through_link(server, 0.025)


@pytest.fixture(scope="session")
def very_far(server):
    """So far that even a loaded machine takes several steps in a round trip."""
    yield from connect_through_link(server, 0.15)


@functools.cache
def cpu_model(name="llama"):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()


def on(device, name="llama"):
    """A copy of a model, whose `steps` counts its forward passes."""
    model = copy.deepcopy(cpu_model(name)).to(device)
    forward = model.forward
    model.steps = 0

    @functools.wraps(forward)
    def counting(*args, **kwargs):
        model.steps += 1
        return forward(*args, **kwargs)

    model.forward = counting
    return model


def stopping_early(name="llama"):
    """Options with which greedy decoding meets its end-of-sequence token within six steps."""
    tokens = cpu_model(name).generate(PROMPT, max_new_tokens=6, pad_token_id=0)[0, 4:].tolist()
    return {
        "eos_token_id": list(dict.fromkeys(tokens))[-1],
        "pad_token_id": 0,
        "max_new_tokens": 40,
    }


def close(actual, expected):
    """Compares two trees of tensors, in one read."""
    ours, theirs = tree_leaves(actual), tree_leaves(expected)
    assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
    values = (torch.cat([x.flatten().float() for x in each]).cpu() for each in (ours, theirs))
    assert_close(*values, rtol=1e-4, atol=1e-4)


def assert_same_cache(actual, expected):
    assert int(actual.get_seq_length()) == int(expected.get_seq_length())
    for ours, theirs in zip(actual.layers, expected.layers, strict=True):
        close((ours.keys, ours.values), (theirs.keys, theirs.values))
        assert getattr(ours, "record_past", False) is False


class Recorder(BaseStreamer):
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append((value.device.type, value.dtype, value.tolist()))

    def end(self):
        self.events.append("end")


@pytest.mark.parametrize("variant", ["plain", "sampled", "padded"])
def test_steps_make_no_reads_of_their_own(far, variant):
    prompt = torch.tensor([[0, 0, 7, 8], [5, 9, 12, 30]]) if variant == "padded" else PROMPT
    options = {"max_new_tokens": 8, "repetition_penalty": 1.2}
    if variant == "sampled":
        options.update(do_sample=True, top_k=1, top_p=0.9, temperature=0.7)
    model, moved = on(far), prompt.to(far)
    with growth(far) as grown:
        tokens = model.generate(moved, attention_mask=(moved != 0).long(), **options)
    # One read finds whether the mask is all ones, and for a batch one finds the padding's side.
    assert (grown["blocking_reads"], grown["cpu_fallbacks"]) == (len(prompt), 0)
    close(tokens, cpu_model().generate(prompt, attention_mask=(prompt != 0).long(), **options))


def test_a_processor_that_needs_the_prompt_still_gets_it(device):
    options = {"max_new_tokens": 4, "encoder_repetition_penalty": 50.0}
    expected = cpu_model().generate(PROMPT, **options)
    assert not torch.equal(expected, cpu_model().generate(PROMPT, max_new_tokens=4))
    close(on(device).generate(PROMPT.to(device), **options), expected)


def test_special_tokens_are_checked_without_reads(far):
    model = on(far)
    with growth(far) as grown:
        model.generate(PROMPT.to(far), max_new_tokens=1, eos_token_id=[1, 2])
    assert grown["blocking_reads"] == 1


@pytest.mark.parametrize("name", ["llama", "sliding"])
def test_steps_past_the_stop_leave_no_trace(very_far, name):
    options = stopping_early(name) | {
        "return_dict_in_generate": True,
        "output_scores": True,
        "output_logits": True,
        "output_hidden_states": True,
    }
    streamed, expected_stream = Recorder(), Recorder()
    expected = cpu_model(name).generate(PROMPT, streamer=expected_stream, **options)
    model = on(very_far, name)
    actual = model.generate(PROMPT.to(very_far), streamer=streamed, **options)

    assert model.steps >= len(expected.scores) + 2
    assert streamed.events == expected_stream.events
    fields = ("sequences", "scores", "logits", "hidden_states")
    close([actual[field] for field in fields], [expected[field] for field in fields])
    assert_same_cache(actual.cache, expected.cache)
    close(
        model.generate(actual.sequences, cache=actual.cache, max_new_tokens=3),
        cpu_model(name).generate(expected.sequences, cache=expected.cache, max_new_tokens=3),
    )


@pytest.mark.parametrize("spare", [-1, 0, 1, 2])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_stop_beside_the_length_limit_is_exact(far, spare, is_streamed):
    options = stopping_early()
    options["max_new_tokens"] = cpu_model().generate(PROMPT, **options).shape[1] - 4 + spare
    ours, theirs = (Recorder(), Recorder()) if is_streamed else (None, None)
    close(
        on(far).generate(PROMPT.to(far), streamer=ours, **options),
        cpu_model().generate(PROMPT, streamer=theirs, **options),
    )
    assert not is_streamed or ours.events == theirs.events


def test_sequences_of_a_batch_stop_at_their_own_steps(far):
    prompts = torch.tensor([[0, 0, 7, 8], [5, 9, 12, 30]])
    inputs = {"input_ids": prompts, "attention_mask": (prompts != 0).long()}
    free = cpu_model().generate(**inputs, max_new_tokens=8)
    options = {"eos_token_id": [int(free[0, 5]), int(free[1, 10])], "max_new_tokens": 40}
    expected = cpu_model().generate(**inputs, **options)
    assert expected.shape[1] <= 11 and (expected[:, -1] == 0).any()
    close(on(far).generate(**{k: v.to(far) for k, v in inputs.items()}, **options), expected)


def test_an_encoder_decoder_returns_the_same_cache(far):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 96,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
    }
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=4.0)
    reference = transformers.T5ForConditionalGeneration(config).eval()
    stop = int(reference.generate(PROMPT, max_new_tokens=3)[0, -1])
    options = {"eos_token_id": stop, "max_new_tokens": 20, "return_dict_in_generate": True}
    expected = reference.generate(PROMPT, **options)
    actual = copy.deepcopy(reference).to(far).generate(PROMPT.to(far), **options)
    close(actual.sequences, expected.sequences)
    assert_same_cache(actual.cache.self_attention_cache, expected.cache.self_attention_cache)


def test_little_is_wasted_on_loopback(device):
    options = stopping_early()
    model = on(device)
    tokens = model.generate(PROMPT.to(device), **options)
    close(tokens, cpu_model().generate(PROMPT, **options))
    assert model.steps <= tokens.shape[1] - 4 + 4


def test_sampling_draws_the_same_numbers_as_a_loop_that_waits(very_far):
    def sample(**options):
        model = on(very_far)
        torch.manual_seed(3)
        stops = list(range(1, 40))
        prompt = PROMPT.to(very_far)
        tokens = model.generate(
            prompt, do_sample=True, eos_token_id=stops, max_new_tokens=40, **options
        )
        return model.steps, torch.cat([tokens[0], torch.rand(4, device=very_far)]).tolist()

    steps, drawn = sample()
    waiting_steps, waiting_drawn = sample(logits_processor=[lambda _, scores: scores])
    assert steps > waiting_steps
    assert drawn == waiting_drawn


@pytest.mark.parametrize("observer", ["criterion", "processor", "hook"])
def test_user_code_sees_no_step_past_the_stop(far, observer):
    def observe(model):
        seen = []

        def criterion(tokens, scores):
            seen.append(tokens.shape[1])
            return torch.zeros(1, dtype=torch.bool, device=tokens.device)

        class Processor(transformers.TemperatureLogitsWarper):
            def __call__(self, tokens, scores):
                seen.append(tokens.shape[1])
                return scores

        options = stopping_early()
        if observer == "criterion":
            options["stopping_criteria"] = [criterion]
        elif observer == "processor":
            options["logits_processor"] = [Processor(1.0)]
        else:
            model.lm_head.register_forward_hook(lambda *_: seen.append(len(seen)))
        return model.generate(PROMPT.to(model.device), **options).tolist(), seen

    assert observe(on(far)) == observe(on("cpu"))


def test_a_streamer_that_raises_leaves_the_cache_at_its_token(far):
    class Cancelling(Recorder):
        def put(self, value):
            super().put(value)
            if len(self.events) == 4:
                raise InterruptedError

    def cancel(model):
        cache = transformers.DynamicCache(config=model.config)
        with pytest.raises(InterruptedError):
            prompt = PROMPT.to(model.device)
            model.generate(prompt, cache=cache, streamer=Cancelling(), max_new_tokens=40)
        return cache

    assert_same_cache(cancel(on(far)), cancel(cpu_model()))


def test_text_streamers_get_the_same_text(far, capsys):
    tokenizer = SimpleNamespace(decode=lambda ids: "".join(f"{n} " for n in ids))
    options = stopping_early()
    cpu_model().generate(PROMPT, streamer=transformers.TextStreamer(tokenizer), **options)
    expected = capsys.readouterr().out
    model = on(far)
    model.generate(PROMPT.to(far), streamer=transformers.TextStreamer(tokenizer), **options)
    assert capsys.readouterr().out == expected

    options["streamer"] = transformers.TextIteratorStreamer(tokenizer, timeout=120)
    thread = threading.Thread(target=model.generate, args=[PROMPT.to(far)], kwargs=options)
    thread.start()
    assert "".join(options["streamer"]) + "\n" == expected
    thread.join()


def test_a_static_cache_is_exact_and_not_compiled(far):
    options = stopping_early() | {"cache_implementation": "static", "return_dict_in_generate": True}
    model = on(far)
    model.get_compiled_call = lambda *_: pytest.fail("generate compiled the model")
    actual = model.generate(PROMPT.to(far), **options)
    expected = on("cpu").generate(PROMPT, **options)
    close(actual.sequences, expected.sequences)
    assert_same_cache(actual.cache, expected.cache)


@pytest.mark.parametrize("name, padding", [("gpt2", 0), ("llama", 500)])
def test_no_step_runs_ahead_that_would_index_out_of_range(far, name, padding):
    options = stopping_early(name) | {"pad_token_id": padding}
    close(
        on(far, name).generate(PROMPT.to(far), **options),
        on("cpu", name).generate(PROMPT, **options),
    )


def test_a_cpu_model_runs_no_step_ahead(device):
    model = on("cpu")
    with growth(device) as grown:
        tokens = model.generate(PROMPT, **stopping_early())
    assert model.steps == tokens.shape[1] - 4
    assert grown["ops"] == 0


def test_a_forward_pass_over_a_long_link_does_not_read_its_mask(far):
    model = on(far)
    with growth(far) as grown:
        prompt = PROMPT.to(far)
        logits = model(prompt, attention_mask=torch.ones_like(prompt)).logits
    assert grown["blocking_reads"] == 0
    close(logits, cpu_model()(PROMPT).logits)


def test_an_unknown_transformers_is_left_alone():
    class GenerationMixin:
        def _sample(self, input_ids, something_new): ...

    sample = GenerationMixin._sample
    module = SimpleNamespace(**vars(transformers.generation.utils))
    module.GenerationMixin = GenerationMixin
    _generate._hook_generation(module)
    assert GenerationMixin._sample is sample
    assert module.DeferredStopCheck is transformers.generation.utils.DeferredStopCheck
