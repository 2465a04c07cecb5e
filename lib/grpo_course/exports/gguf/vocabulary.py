"""A tokenizer as llama.cpp reads it. Only byte-level BPE is written."""

import json
from typing import Any

from grpo_course.exports.gguf.weights import refusal
from grpo_course.support.extras import require

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp takes no rule for cutting text into words, only the name of one that it knows.
SPLITTERS = {
    ("bytes with its own rule",): "gpt-2",
    ("each digit", "bytes with its own rule"): "smollm",
    (_WORDS + r"\p{N}" + _REST, "bytes"): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
}


def splitter(tokenizer: Any) -> str:
    """llama.cpp's name for how this tokenizer cuts text up. A wrong one would quietly give other tokens."""
    described = _described(tokenizer)
    first = described.get("pre_tokenizer") or {"type": "none"}
    stages = tuple(map(_stage, first.get("pretokenizers", [first])))
    if described["model"]["type"] != "BPE" or stages not in SPLITTERS:
        raise refusal("its tokenizer is not byte-level BPE as in GPT-2, SmolLM, Qwen2 or Llama 3")
    return SPLITTERS[stages]


def _stage(stage: dict[str, Any]) -> str:
    if stage["type"] == "ByteLevel" and not stage["add_prefix_space"]:
        return "bytes with its own rule" if stage["use_regex"] else "bytes"
    if stage["type"] == "Digits" and stage["individual_digits"]:
        return "each digit"
    return stage.get("pattern", {}).get("Regex", stage["type"])


def _described(tokenizer: Any) -> dict[str, Any]:
    """From the tokenizer in use, since transformers may have built another than its file describes."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise refusal("its tokenizer is not from the tokenizers library")
    return json.loads(tokenizer.backend_tokenizer.to_str())


def add_vocabulary(writer: Any, tokenizer: Any, size: int, ends: set[int]) -> None:
    kinds = require("gguf", "gguf").TokenType
    spelling = {token: text for text, token in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder

    def kind(token: int) -> int:
        if token in added:
            return kinds.CONTROL if added[token].special else kinds.USER_DEFINED
        return kinds.NORMAL if token in spelling else kinds.UNUSED  # a model may have rows to spare

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter(tokenizer))
    writer.add_token_list([spelling.get(token, f"[PAD{token}]") for token in range(size)])
    writer.add_token_types(list(map(kind, range(size))))
    writer.add_token_merges([" ".join(pair) for pair in _described(tokenizer)["model"]["merges"]])
    # Left out, llama.cpp would take token 11 for the opening one.
    opening = tokenizer.bos_token_id
    writer.add_bos_token_id(tokenizer.pad_token_id if opening is None else opening)
    writer.add_add_bos_token(False)  # a chat template writes its own
    writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    others = sorted(ends - {tokenizer.eos_token_id})
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
