"""What `teletensor api` answers to OpenAI's client."""

import json

import openai
import pytest
import scripted_model
import torch
import transformers
from endpoint import BERT, LLAMA, Api
from openai.lib.streaming.chat import ChatCompletionStreamState
from safetensors.torch import load_file
from scripted_model import given_to_template
from test_models import download
from torch.testing import assert_close

WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}},
}


@pytest.fixture(scope="module")
def api(server):
    with Api(LLAMA, "--device", server.spec, "--embedding-model", BERT) as api:
        yield api


@pytest.fixture(scope="module")
def scripted(environment, tmp_path_factory):
    with Api(scripted_model.write(tmp_path_factory.mktemp("scripted"))) as api:
        yield api


def whole_and_streamed(api, content, **options):
    """The answer's choice, and the one that the client puts together from a stream."""
    messages = [{"role": "user", "content": content}]
    state = ChatCompletionStreamState()
    for chunk in api.chat(*messages, stream=True, **options):
        state.handle_chunk(chunk)
    return api.chat(*messages, **options).choices + state.current_completion_snapshot.choices


def calls_of(choice):
    return [(it.function.name, it.function.arguments) for it in choice.message.tool_calls]


def test_models_are_listed_under_the_names_that_requests_use(api):
    assert [model.id for model in api.client.models.list()] == ["tiny", str(BERT)]
    assert api.client.models.retrieve(str(BERT)).id == str(BERT)
    with pytest.raises(openai.NotFoundError, match="no model gpt-4; ask for tiny"):
        api.client.models.retrieve("gpt-4")


def test_a_chat_has_the_tokens_and_the_logprobs_of_transformers(api):
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLAMA)
    model = transformers.AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.float32)
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    expected = model.generate(
        **prompt, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
    )
    length = prompt["input_ids"].shape[1]
    best = torch.cat(expected.logits).log_softmax(-1).topk(3).values

    options = {"temperature": 0, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 3}
    for choice in whole_and_streamed(api, messages[0]["content"], **options):
        text = tokenizer.decode(expected.sequences[0, length:], skip_special_tokens=True)
        assert (choice.message.content, choice.finish_reason) == (text, "length")
        tokens = choice.logprobs.content
        assert b"".join(bytes(it.bytes) for it in tokens).decode(errors="replace") == text
        top = [[it.logprob for it in token.top_logprobs] for token in tokens]
        assert_close(torch.tensor(top), best, atol=1e-3, rtol=0)
        assert_close(torch.tensor([it.logprob for it in tokens]), best[:, 0], atol=1e-3, rtol=0)
    usage = api.chat(*messages, **options).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (length, 12)
    assert usage.total_tokens == length + 12


def test_completions_take_several_prompts_and_give_several_choices_of_each(scripted):
    answer = scripted.complete(["@hello", "x @again"], n=2, max_tokens=7, logprobs=2)
    texts = [(it.index, it.text, it.finish_reason) for it in answer.choices]
    hello, again = ("Hello, world! Bye", "stop"), ("more " * 7, "length")
    assert texts == [(0, *hello), (1, *hello), (2, *again), (3, *again)]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (1 + 3, 2 * 6 + 2 * 7)
    logprobs = answer.choices[0].logprobs
    assert logprobs.tokens == scripted_model.SCRIPTS["@hello"]
    assert logprobs.text_offset == [0, 3, 7, 10, 12]
    assert [max(top, key=top.get) for top in logprobs.top_logprobs] == logprobs.tokens
    assert logprobs.token_logprobs == pytest.approx([0] * 5, abs=1e-4)
    assert scripted.complete("@again").usage.completion_tokens == 16


def test_a_stream_ends_with_its_usage_which_counts_the_cached_prefix(api):
    def run(prompt):
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = api.complete(prompt, max_tokens=4, temperature=0, **options)
        assert last.choices == [] and all(chunk.usage is None for chunk in chunks)
        assert [it.choices[0].finish_reason for it in chunks[-1:]] == ["length"]
        return last.usage

    prefix = list(range(100, 200))
    assert run([*prefix, 5]).prompt_tokens_details.cached_tokens == 0
    usage = run([*prefix, 6, 7])
    assert 64 <= usage.prompt_tokens_details.cached_tokens <= 100
    assert (usage.prompt_tokens, usage.completion_tokens) == (102, 4)


@pytest.mark.parametrize(
    ("stop", "text"),
    [(", world", "Hello"), (["Bye", "l"], "He"), ("Bye!", "Hello, world! Bye")],
)
def test_a_stop_string_may_span_tokens_and_is_not_shown(scripted, stop, text):
    for choice in whole_and_streamed(scripted, "@hello", stop=stop):
        assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_a_seed_repeats_a_sample_and_each_choice_has_its_own(api):
    def sample(**options):
        answer = api.complete("Once", temperature=1.5, max_tokens=20, n=2, **options)
        return [choice.text for choice in answer.choices]

    first = sample(seed=-7)
    assert first[0] != first[1]
    assert sample(seed=-7) == first
    assert sample(seed=8) != first
    assert sample() != sample()


def test_each_sampling_setting_reaches_the_model(api):
    def tokens(**options):
        options = {"temperature": 0, "max_tokens": 30, "ignore_eos": True, **options}
        return api.complete("Once", logprobs=0, extra_body=options).choices[0].logprobs.tokens

    greedy = tokens()
    for only_the_best in [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}]:
        assert tokens(temperature=2, **only_the_best) == greedy
    assert tokens(logit_bias={"66": 100}) == ["a"] * 30
    assert len(set(greedy)) < 30
    for penalty in [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 9}]:
        assert len(set(tokens(**penalty))) > len(set(greedy))


def test_reasoning_comes_apart_from_the_content(scripted):
    for choice in whole_and_streamed(scripted, "@think"):
        assert choice.message.reasoning_content == "Let me see."
        assert choice.message.content == "Four."


def test_a_stop_string_in_the_reasoning_ends_nothing(scripted):
    for choice in whole_and_streamed(scripted, "@think", stop=["me", "ur"]):
        assert (choice.message.reasoning_content, choice.message.content) == ("Let me see.", "Fo")


def test_qwen_tool_calls_are_parsed_if_tools_are_given(scripted):
    calls = [("weather", '{"city": "Köln", "at": 9}'), ("time", "{}")]
    for choice in whole_and_streamed(scripted, "@qwen", tools=[WEATHER]):
        assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
        assert calls_of(choice) == calls
        assert len({call.id for call in choice.message.tool_calls}) == 2
    for choice in whole_and_streamed(scripted, "@qwen", tools=[WEATHER], parallel_tool_calls=False):
        assert (calls_of(choice), choice.finish_reason) == (calls[:1], "tool_calls")
    [choice] = scripted.chat("@qwen", tools=[WEATHER], tool_choice="none").choices
    assert choice.message.content == "".join(scripted_model.SCRIPTS["@qwen"])
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


def test_llama_tool_calls_are_parsed_with_and_without_their_tag(environment, tmp_path):
    with Api(scripted_model.write(tmp_path, tool_marker="<|python_tag|>")) as api:
        for script in ["@tagged", "@bare"]:
            for choice in whole_and_streamed(api, script, tools=[WEATHER]):
                assert calls_of(choice) == [("weather", '{"city": "Oslo"}')]
                assert (choice.message.content or None, choice.finish_reason) == (
                    None,
                    "tool_calls",
                )


def test_the_template_gets_earlier_calls_as_objects_and_tools_in_their_order(scripted):
    answer = scripted.chat("@qwen", tools=[WEATHER], parallel_tool_calls=False).choices[0].message
    call_id = answer.tool_calls[0].id
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    result = {"role": "tool", "content": "Rain.", "tool_call_id": call_id}
    with pytest.raises(openai.BadRequestError) as refusal:
        scripted.chat(
            {"role": "developer", "content": parts},
            answer.model_dump(),
            result,
            "show",
            tools=[WEATHER],
            extra_body={"chat_template_kwargs": {"extra": [False]}},
        )
    messages, tools, extra = given_to_template(refusal.value.body["message"])
    function = {"name": "weather", "arguments": {"city": "Köln", "at": 9}}
    call = {"id": call_id, "type": "function", "function": function}
    assert json.dumps(messages[:3]) == json.dumps(
        [
            {"role": "system", "content": "One.\nTwo."},
            {"role": "assistant", "content": "On it.", "tool_calls": [call]},
            result,
        ]
    )
    assert (json.dumps(tools), extra) == (json.dumps([WEATHER]), [False])


def test_embeddings_are_the_same_in_each_form(api):
    expected = json.loads((BERT / "expected.json").read_text())
    short = expected["ids"][1][: expected["lengths"][1]]

    def embed(texts, **options):
        answer = api.client.embeddings.create(model=str(BERT), input=texts, **options)
        assert [item.index for item in answer.data] == list(range(len(answer.data)))
        return torch.tensor([item.embedding for item in answer.data]), answer.usage.prompt_tokens

    mean = load_file(BERT / "expected.safetensors")["mean"][1:2]
    vector, tokens = embed(expected["texts"][1])
    assert_close(torch.cosine_similarity(vector, mean), torch.ones(1))
    assert tokens == len(short)
    assert_close(embed(short, encoding_format="float", dimensions=32)[0], vector)
    many, _ = embed(["Why?"] * 200 + [expected["texts"][1]])
    assert_close(many[200:], vector)
    assert not torch.allclose(many[:1], vector, atol=1e-2)


def test_an_encoder_alone_serves_only_embeddings(environment):
    with Api(BERT) as api:
        assert len(api.client.embeddings.create(model="tiny", input="Sky").data[0].embedding) == 32
        with pytest.raises(openai.BadRequestError, match="only serves /v1/embeddings"):
            api.chat("Hi")


def test_smollm2_remembers_a_turn_that_it_does_not_compute_again(server):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    download(name)
    with Api(name, "--device", server.spec, "--cache-tokens", "1024", "--context", "512") as api:
        question = "What is the capital of France?"
        first = api.chat(question, temperature=0, max_tokens=12)
        assert "Paris" in first.choices[0].message.content
        second = api.chat(
            question, first.choices[0].message, "And of Italy?", temperature=0, max_tokens=12
        )
        assert "Rome" in second.choices[0].message.content
        assert second.usage.prompt_tokens_details.cached_tokens >= 32
