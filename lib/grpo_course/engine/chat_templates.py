"""Give any chat template what training needs: a system prompt, a fixed date, no thinking, and tools.

Each is a few lines of Jinja put before the model's own template, and only where that falls short. They live
in the tokenizer, so TRL and every export show the model just what training did.
"""

import copy
import json
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from grpo_course.support.errors import CourseError

ASKED = {"role": "user", "content": "probe-question"}
SYSTEM_IN_USER = """
{%- if messages[0].role == 'system' -%}
{%- set messages = [{'role': 'user', 'content': messages[0].content ~ '\\n\\n' ~ messages[1].content}]
    + messages[2:] -%}
{%- endif -%}"""
# It shadows transformers' `strftime_now`. The date is the one that Llama 3's templates fall back to.
FIXED_DATE = (
    "{%- macro strftime_now(format) -%}{{- format | replace('%-d', '%d')"
    + "".join(f" | replace('%{code}', '{datetime(2024, 7, 26):%{code}}')" for code in "aAbBdHIjmMpSyY")
    + " -}}{%- endmacro -%}"
)
NO_THINKING = "{%- set enable_thinking = false -%}"
CLOSE_THINKING = "{%- if add_generation_prompt -%}{{- '\\n</think>\\n\\n' -}}{%- endif -%}"
# The first message carries the tools, so that a list of messages is a whole prompt wherever it goes.
OWN_TOOLS = "{%- if messages[0].tools is defined -%}{%- set tools = messages[0].tools -%}{%- endif -%}"
SUPPLIED_TOOLS = """
{%- if tools or messages[0].tools is defined -%}
{%- set chat = namespace(offer='Tools:\\n', turns=[]) -%}
{%- for tool in tools or messages[0].tools -%}
{%- set chat.offer = chat.offer ~ (tool.function | tojson) ~ '\\n' -%}
{%- endfor -%}
{%- set chat.offer = chat.offer ~ 'To use one, reply with only '
    ~ '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>' -%}
{%- for message in messages -%}
{%- if message.role == 'system' -%}
{%- set chat.offer = message.content ~ '\\n\\n' ~ chat.offer -%}
{%- elif message.role == 'tool' -%}
{%- set said = '<tool_response>' ~ message.content ~ '</tool_response>' -%}
{%- set chat.turns = chat.turns + [{'role': 'user', 'content': said}] -%}
{%- elif message.tool_calls is defined -%}
{%- set call = '<tool_call>' ~ (message.tool_calls[0].function | tojson) ~ '</tool_call>' -%}
{%- set said = (message.content or '') ~ call -%}
{%- set chat.turns = chat.turns + [{'role': 'assistant', 'content': said}] -%}
{%- else -%}
{%- set chat.turns = chat.turns + [message] -%}
{%- endif -%}
{%- endfor -%}
{%- set messages = [{'role': 'system', 'content': chat.offer}] + chat.turns -%}
{%- set tools = none -%}
{%- endif -%}"""


def allow_system(tokenizer: Any) -> None:
    """Where a template refuses or drops a system message, as Gemma 2's does, it opens the user's instead."""
    if "probe-rule" not in _shown(tokenizer, [{"role": "system", "content": "probe-rule"}, ASKED]):
        _put_first(tokenizer, SYSTEM_IN_USER)


def pin_date(tokenizer: Any) -> None:
    """Replace the current date in the template with a constant, so a prompt's tokens are reproducible."""
    if "strftime_now" in tokenizer.get_chat_template():
        _put_first(tokenizer, FIXED_DATE)


def turn_end(tokenizer: Any) -> int:
    """The token with which the template closes a reply. For Gemma and Phi, it is not `eos_token`."""
    shown = _shown(tokenizer, [ASKED, {"role": "assistant", "content": "probe-reply"}], False)
    after = tokenizer.encode(shown.partition("probe-reply")[2].strip(), add_special_tokens=False)
    return after[0] if after and after[0] in tokenizer.added_tokens_decoder else tokenizer.eos_token_id


def stop_thinking(tokenizer: Any) -> None:
    """By the template's own switch, or else by closing the block that it opens."""
    if "enable_thinking" in tokenizer.get_chat_template():
        _put_first(tokenizer, NO_THINKING)
    if _shown(tokenizer, [ASKED]).rstrip().endswith("<think>"):
        tokenizer.chat_template = tokenizer.get_chat_template() + CLOSE_THINKING


def offer_tools(tokenizer: Any, tools: Sequence[Any] = ()) -> Callable[[str], str]:
    """Use the template's own form for tools if it has one that can be read back, and otherwise supply one.

    Returns a function that rewrites a reply's tool call as JSON, which is what environments read. XML has
    no types, so it reads each argument by its schema in `tools`.
    """
    call = {"name": "probe_tool", "arguments": {"text": "probe-argument"}}
    parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}}
    tool = {"type": "function", "function": {"name": "probe_tool", "description": "probe-help"}}
    tool["function"] |= {"parameters": parameters | {"required": ["text"]}}  # type: ignore[operator]
    messages = [
        ASKED,
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "name": "probe_tool", "content": "probe-result"},
    ]
    shown = _shown(tokenizer, messages, tools=[tool])
    if all(part in shown for part in ("probe-help", "probe-argument", "probe-result")):
        as_json = '"name": "probe_tool"' in shown and json.dumps(call["arguments"]) in shown
        if rewrite := str if as_json else _call_reader(tokenizer, tools):
            _put_first(tokenizer, OWN_TOOLS)
            return rewrite
    _put_first(tokenizer, SUPPLIED_TOOLS)
    return str


def _call_reader(tokenizer: Any, tools: Sequence[Any]) -> Callable[[str], str] | None:
    """For a template whose calls are XML or Python. transformers reads those, given a description."""
    from trl.chat_template_utils import add_response_schema

    reader = copy.copy(tokenizer)
    if not getattr(reader, "response_template", None):
        template = reader.get_chat_template().removesuffix(CLOSE_THINKING)
        for prefix in (SYSTEM_IN_USER, FIXED_DATE, NO_THINKING, OWN_TOOLS):  # TRL matches the exact text
            template = template.replace(prefix.strip() + _OURS_ENDS, "")
        reader.chat_template = template
        try:
            add_response_schema(reader)
        except ValueError:  # TRL doesn't know this template
            return None
    prompt = _shown(tokenizer, [ASKED])

    def rewrite(reply: str) -> str:
        try:
            message = reader.parse_response(reply + reader.eos_token, prefix=prompt, tools=list(tools))
        except (ValueError, TypeError):  # a broken call stays as it is, and the environment counts it
            return reply
        calls = message.get("tool_calls") or []
        return "".join(f"<tool_call>{json.dumps(call['function'])}</tool_call>" for call in calls) or reply

    return rewrite


_OURS_ENDS = "{{- '' }}"  # it also keeps Jinja from trimming the start of the model's own template


def _put_first(tokenizer: Any, lines: str) -> None:
    if lines.strip() not in (template := tokenizer.get_chat_template()):  # a saved tokenizer has it already
        tokenizer.chat_template = lines.strip() + _OURS_ENDS + template


def _shown(tokenizer: Any, messages: list[Any], asking: bool = True, **options: Any) -> str:
    """The text of a prompt, or none if the template refuses these messages."""
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=asking, tokenize=False, **options
        )
    except (TemplateError, TypeError):
        return ""


def encode(tokenizer: Any, messages: list[Any]) -> list[int]:
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except TemplateError as failure:
        roles = ", ".join(message["role"] for message in messages)
        raise CourseError(f"The model's chat template refuses a prompt ({roles}): {failure}") from failure
