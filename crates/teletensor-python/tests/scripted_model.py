"""A real Llama checkpoint whose next token depends on its last alone, so that it recites scripts."""

import itertools
import json

import numpy
import safetensors.numpy
import tokenizers

# After the key, the model writes these tokens and stops. No two tokens are the same.
SCRIPTS = {
    "@hello": ["Hel", "lo, ", "wor", "ld", "! Bye"],
    "@think": ["<think>", "\nLet me", " see.\n", "</think>", "\n\nFour."],
    "@qwen": [
        "On it.\n<tool",
        '_call>\n{"name": "weather", "argu',
        'ments": {"city": "Köln", "at": 9}}\n</tool_',
        'call>\n<tool_call>\n{"name": "time", "arguments": {}}',
        "\n</tool_call>",
    ],
    "@tagged": ["<|python_tag|>", '{"name": "weather", ', '"parameters": {"city": "Oslo"}}'],
    "@bare": ['{"name": "weath', 'er", "parameters": {"city": "Oslo"}', "} "],
    "@escape": ["a\x1b]0;title\x07", "\x9b2Jb"],
    # Its last token makes the logits NaN.
    "@fail": ["So far", " so good"],
    # This one never stops.
    "@again": ["more "],
}
SPECIAL = ["</s>", "<|python_tag|>"]

# The prompt ends with the last message. For "show", the error tells what the template was given.
TEMPLATE = """
{%- if messages[-1].content == "show" %}
    {{- raise_exception("GIVEN" ~ [messages, tools, extra | default(none)] | tojson ~ "END") }}
{%- endif %}
{%- if tools %}Call {{ tools | tojson }} with FORMAT.{% endif %}
{%- for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor -%}
"""


def given_to_template(error):
    """The messages, the tools and the variable `extra`, from the error that "show" causes."""
    return json.loads(error.split("GIVEN")[1].split("END")[0])


def write(folder, tool_marker="<tool_call>", context=1 << 15):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: index for index, letter in enumerate(letters)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    chains = [[key, *script, "</s>"] for key, script in SCRIPTS.items()]
    chains[-1][-1] = chains[-1][-2]
    tokens = list(dict.fromkeys(token for chain in chains for token in chain))
    tokenizer.add_tokens([token for token in tokens if token not in SPECIAL])

    # Each token of a script has a dimension of its own. All others share the last, and stop.
    hidden = 64
    size = tokenizer.get_vocab_size()
    table = numpy.zeros((size, hidden), numpy.float32)
    head = numpy.zeros_like(table)
    table[:, -1] = head[tokenizer.token_to_id("</s>"), -1] = 10
    for chain in chains:
        for token, following in itertools.pairwise(chain):
            table[tokenizer.token_to_id(token)] = numpy.eye(hidden)[tokens.index(token)]
            head[tokenizer.token_to_id(following), tokens.index(token)] = 10
    table[tokenizer.token_to_id(SCRIPTS["@fail"][-1])] = numpy.nan
    weights = {"model.embed_tokens.weight": table, "lm_head.weight": head}
    layer = "model.layers.0"
    for name in ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]:
        weights[f"{name}.weight"] = numpy.ones(hidden, numpy.float32)
    for part, names in {"self_attn": ["q", "k", "v", "o"], "mlp": ["gate", "up", "down"]}.items():
        for name in names:
            weights[f"{layer}.{part}.{name}_proj.weight"] = numpy.zeros((hidden, hidden), "f4")

    config = {
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": context,
        "eos_token_id": tokenizer.token_to_id("</s>"),
    }
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>"}
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("FORMAT", tool_marker))
    return folder
