"""Redact secrets from environment arguments before they are stored, and request them again when needed."""

import ast
import functools
import getpass
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from grpo_course.support.errors import CourseError

PLACEHOLDER = "<secret>"
MIN_SECRET_LENGTH = 4  # shorter numbers, as in secret=7, are settings
# `key` and `token` count only at the end of a name, so token_limit and max_tokens are stored.
_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|passcode|secret|credential|authorization|cookie|apikey"
    r"|(^|_)(pass|pwd?|pin|pat|o?auth|bearer|jwt|creds|login|dsn|sig|signature|webhook(_url)?|key"
    r"|(api|access|private)_?keys?)(_?\d+)?$|token(_?\d+)?$|(^|_)api_key_"
    r"|(auth|key|token)_header|(app|auth|license|service)key$"
    r"|(^|_)(key|token)_(anthropic|aws|azure|gemini|github|google|hf|openai)"
)
_SETTING_NAME = re.compile(
    r"(answer|column|input|label|obs|observation|output|primary|prompt|reward|sort|target)_key"
    r"|(bos|end|eos|mask|max|pad|start|stop)_token"
)
_SECRET_TEXT = re.compile(
    r"(?<=://)([^/\s:@]+:(?!\d+/)[^\s@]*/[^\s@]*|[^/\s]+)(?=@)"  # a URL's user and password
    r"|(?<=\bBearer )[\w.~+/=-]{8,}"
    r"|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+"
    r"|\b[a-f\d]{32}\b"  # 128 bits in hexadecimal; a commit hash is longer
    r"|\b(sk-|[sr]k_|hf_|gsk_|gh[opsu]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|eyJ)(?=[\w.-]*[A-Z\d])[\w.-]{8,}"
    r"|\b(?=[^\W_]*[a-z])(?=[^\W_]*[A-Z])(?=[^\W_]*\d)[A-Za-z\d]{24,}\b"  # a random base62 string
)
_HEADER = re.compile(r"(?im)^((?:x-[\w-]*(?:key|token|secret)|api-?key|authorization|cookie): *)\S.*")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)=([^\s&;]+)")  # in a query string or a connection string


def parse_value(text: str) -> Any:
    """Parse an option's value as JSON, then as a Python literal. Other text is returned unchanged."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError):
            return parse(text.lower() if text.lower() in ("true", "false") else text)
    return text


def redact_secrets(value: Any, name: str = "") -> Any:
    """Return `value` with each secret, at any depth, replaced by PLACEHOLDER. `name` is the value's key."""
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return value
    if _is_secret_name(name):
        is_short_number = isinstance(value, int | float) and len(str(value)) < MIN_SECRET_LENGTH
        return value if is_short_number else PLACEHOLDER
    if isinstance(value, Mapping):
        return {key: redact_secrets(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(redact_secrets, value))
    return _redact_text(value) if isinstance(value, str) else value


def _is_secret_name(name: str) -> bool:
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    if not snake_case.isidentifier() or _SETTING_NAME.fullmatch(snake_case):
        return False
    return bool(_SECRET_NAME.search(snake_case))


def _redact_text(text: str) -> str:
    if text.startswith(("{", "[")):  # `Env.depends_on` holds options as JSON text
        with suppress(ValueError):
            redacted = redact_secrets(parsed := json.loads(text))
            return text if json.dumps(redacted) == json.dumps(parsed) else json.dumps(redacted)
    text = _SECRET_TEXT.sub(PLACEHOLDER, _HEADER.sub(rf"\1{PLACEHOLDER}", text))
    return _ASSIGNMENT.sub(lambda match: f"{match[1]}={redact_secrets(match[2], match[1])}", text)


def _find_secret_arguments(argv: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the index in `argv` and the text of each --env-arg value that contains a secret."""
    for index, word in enumerate(argv):
        flag, _, pair = word.partition("=") if word.startswith("--") else (argv[index - 1], "", word)
        name, _, text = (part.strip() for part in pair.partition("="))
        if len(flag) > len("--") and "--env-arg".startswith(flag):  # argparse accepts abbreviations
            value = parse_value(text)
            if contains_placeholder(redact_secrets(value, name)):
                yield index, text


def redact_command(command: str) -> str:
    """Return the shell `command` with each secret --env-arg value replaced by PLACEHOLDER."""
    argv = shlex.split(command)
    secrets = dict(_find_secret_arguments(argv))
    for index, text in secrets.items():
        argv[index] = argv[index].rstrip().removesuffix(text) + PLACEHOLDER
    return shlex.join(argv) if secrets else command


def redact_message(message: str, argv: Sequence[str]) -> str:
    """Return an error `message` without the secrets that `argv` contains or that were requested again."""
    for text in [*(text for _, text in _find_secret_arguments(argv)), *_requested_secrets.values()]:
        if len(text) >= MIN_SECRET_LENGTH:
            message = message.replace(text, PLACEHOLDER)
    return message


def contains_placeholder(value: Any) -> bool:
    return PLACEHOLDER in str(value)


def get_variable_name(name: str) -> str:
    """Return the environment variable that supplies the secret argument `name`."""
    return "GRPO_SECRET_" + re.sub(r"\W", "_", name, flags=re.ASCII).upper()


def restore_secrets(env_args: Mapping[str, Any]) -> dict[str, Any]:
    """Return `env_args` with each redacted value read from its environment variable or from the terminal."""
    return {
        name: parse_value(_request_secret(name)) if contains_placeholder(value) else value
        for name, value in env_args.items()
    }


_requested_secrets: dict[str, str] = {}
_prompt_once = functools.cache(lambda name: getpass.getpass(f"Value of --env-arg {name} (not stored): "))


def _request_secret(name: str) -> str:
    variable = get_variable_name(name)
    text = os.environ.get(variable) or (_prompt_once(name) if sys.stdin.isatty() else "")
    if not text:
        raise CourseError(
            f"--env-arg {name} is a secret, so the run did not store it. Set the environment variable "
            f"{variable}, or pass --env-arg {name}=VALUE to a command that takes it."
        )
    _requested_secrets[name] = text
    return text
