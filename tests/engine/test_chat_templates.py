"""The prefixes that the course adds to real chat templates, which TRL ships."""

import json
from datetime import datetime
from pathlib import Path

import pytest
import trl
from grpo_course.engine import chat_templates
from grpo_course.models.tiny import tiny_tokenizer
from transformers.utils import chat_template_utils

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
DATED_TEMPLATES = [
    path.stem
    for path in sorted(TEMPLATES.glob("*.jinja"))
    if "strftime_now" in path.read_text(encoding="utf-8") and "training" not in path.stem
]
QUESTION = {"role": "user", "content": "Hi"}


def make_tokenizer(template_name):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<|begin|>", "eos_token": "<|im_end|>"})
    tokenizer.chat_template = (TEMPLATES / f"{template_name}.jinja").read_text(encoding="utf-8")
    return tokenizer


@pytest.mark.parametrize("template_name", DATED_TEMPLATES)
def test_prompt_has_the_pinned_date_on_any_day(template_name, monkeypatch):
    def encode_on(*date):
        monkeypatch.setattr(
            chat_template_utils, "datetime", type("Clock", (), {"now": lambda: datetime(*date)})
        )
        return chat_templates.encode(tokenizer, [QUESTION])

    tokenizer = make_tokenizer(template_name)
    expected_tokens = encode_on(2024, 7, 26)
    chat_templates.pin_date(tokenizer)
    assert encode_on(2031, 2, 3) == expected_tokens


@pytest.mark.parametrize("template_name", ["qwen3_5_think", "qwen3_5_nothink"])
def test_xml_tool_calls_use_the_templates_own_form(template_name):
    tokenizer = make_tokenizer(template_name)
    chat_templates.stop_thinking(tokenizer)
    parameters = {"type": "object", "properties": {"a": {"type": "array"}, "b": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": parameters}}]
    rewrite_call = chat_templates.offer_tools(tokenizer, tools)
    assert "<function=" in tokenizer.decode(chat_templates.encode(tokenizer, [QUESTION | {"tools": tools}]))
    arguments = "<parameter=a>\n[1, 2]\n</parameter>\n<parameter=b>\n7\n</parameter>"
    rewritten = rewrite_call(f"<tool_call>\n<function=add>\n{arguments}\n</function>\n</tool_call>")
    expected_call = {"name": "add", "arguments": {"a": [1, 2], "b": "7"}}
    assert rewritten == f"<tool_call>{json.dumps(expected_call)}</tool_call>"
