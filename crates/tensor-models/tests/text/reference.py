"""Answers the questions on standard input with transformers. See reference.rs."""

import json
import sys
from typing import Any

from transformers import AutoTokenizer


def chat(tokenizer: Any, messages: str, prompts: bool) -> dict[str, Any] | None:
    options = {"conversation": json.loads(messages), "add_generation_prompt": prompts}
    try:
        text = tokenizer.apply_chat_template(**options, tokenize=False)
    except Exception:  # noqa: BLE001
        # A template can raise anything, and that it fails is the answer.
        return None
    ids = None if prompts else tokenizer.apply_chat_template(**options)["input_ids"]
    return {"text": text, "ids": ids}


def answer(question: dict[str, Any]) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(question["folder"], trust_remote_code=False)
    return {
        "encoded": [tokenizer(text)["input_ids"] for text in question["texts"]],
        "decoded": [tokenizer.decode(ids, skip_special_tokens=True) for ids in question["ids"]],
        "chats": [chat(tokenizer, *it) for it in question["chats"]],
    }


json.dump([answer(question) for question in json.load(sys.stdin.buffer)], sys.stdout)
