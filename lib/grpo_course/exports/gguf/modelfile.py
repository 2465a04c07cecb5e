"""Ollama's Modelfile. Ollama reads Go templates, not Jinja, so one is made from what the Jinja writes."""

import json
import re
from typing import Any

from grpo_course.exports.gguf.weights import refusal
from grpo_course.exports.prompt_format import PromptFormat

MARK = "probe-content"


def modelfile(tokenizer: Any, file: str, prompt_format: PromptFormat, reply_tokens: int, context: int) -> str:
    """Return a Modelfile whose defaults are the run's system prompt and tools."""
    system = prompt_format.system
    tools: dict[str, Any] = {"tools": prompt_format.tools} if prompt_format.tools else {}

    def around(*roles: str) -> list[str]:
        messages = [{"role": role, "content": MARK} for role in roles]
        messages[0] |= tools
        parts = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False).split(
            MARK
        )
        if len(parts) != len(roles) + 1:
            raise refusal("its chat template doesn't show each message once, as a Modelfile needs")
        return parts

    before_system, after_system, before_reply, after_reply, asking = around(
        "system", "user", "assistant", "user"
    )
    # SYSTEM has no way to escape a quote. The template has, so an awkward prompt goes in there.
    is_plain = _fits_system_instruction(system)
    unprompted = around("user")[0] if is_plain else before_system + system + after_system
    template = (
        f"{{{{ if .System }}}}{_go(before_system)}{{{{ .System }}}}{_go(after_system)}"
        f"{{{{ else }}}}{_go(unprompted)}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "assistant" }}'
        f"{_go(before_reply)}{{{{ .Content }}}}{_go(after_reply)}"
        '{{ else if ne .Role "system" }}{{ .Content }}{{ end }}{{ end }}'
        f"{_go(asking)}"
    )
    lines = [
        f"FROM ./{file}",
        f'TEMPLATE """{template}"""',
        *([f'SYSTEM """{system}"""'] if system and is_plain else []),
        "# Greedy, as the run was tested. Ollama would otherwise sample.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        f"PARAMETER num_predict {reply_tokens}",
        f"PARAMETER num_ctx {context}",
    ]
    return "".join(f"{line}\n" for line in lines)


def _fits_system_instruction(system: str) -> bool:
    return '"""' not in system and system == system.strip().strip('"')


def get_template_defaults(prompt_format: PromptFormat) -> str:
    """Return Jinja that sets the defaults which a Modelfile can hold only in TEMPLATE.

    Ollama ignores TEMPLATE if the GGUF's chat template supports tools or thinking, so that needs them too.
    """
    prefix = ""
    if not _fits_system_instruction(prompt_format.system):
        message = _to_jinja({"role": "system", "content": prompt_format.system})
        assignment = f"{{% set messages = [{message}] + messages %}}"
        prefix += "{% if messages[0].role != 'system' %}" + assignment + "{% endif %}"
    if prompt_format.tools:
        prefix += f"{{% if not tools %}}{{% set tools = {_to_jinja(prompt_format.tools)} %}}{{% endif %}}"
    return prefix and prefix + "{{ '' }}"  # or trim_blocks would remove a newline that starts the template


def _to_jinja(value: Any) -> str:
    """Return a Jinja literal. It is JSON, except for `none`."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_to_jinja(key)}: {_to_jinja(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_to_jinja, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _go(text: str) -> str:
    """An action that prints this text. No quote is left in it, so none can close the Modelfile's own."""
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    return '{{ "' + re.sub(r"\\.", lambda pair: pair[0].replace('"', "u0022"), escaped) + '" }}'
