"""A constraint admits exactly one token sequence for each action."""

import json
import random
import string

import pytest
from grpo_course.engine.constraints import Vocabulary
from grpo_course.models.tiny import tiny_tokenizer
from transformers import LlamaTokenizer


def make_sentencepiece_tokenizer():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [*string.ascii_letters, *string.digits, *string.punctuation, "▁-", "-0", "0}", "00"]
    return LlamaTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])


@pytest.fixture(scope="module", params=[tiny_tokenizer, make_sentencepiece_tokenizer])
def vocabulary(request):
    return Vocabulary(request.param())


def compile_field(vocabulary, field):
    schema = {"type": "object", "properties": {"a": field}, "required": ["a"], "additionalProperties": False}
    return vocabulary.constraint(schema)


def list_replies(constraint, tokens=()):
    assert len(tokens) < 40
    if tokens and tokens[-1] == constraint.vocabulary.end:
        return [b"".join(map(constraint.vocabulary.spelling, tokens[:-1])).decode()]
    following = constraint.next_tokens(tokens)
    return [reply for token in following for reply in list_replies(constraint, (*tokens, token))]


@pytest.mark.parametrize(
    ("field", "expected_values"),
    [
        ({"const": 0}, [0]),
        ({"enum": [0.0, 0.5, -0.05, -1]}, [0, 0.5, -0.05, -1]),
        ({"type": "integer", "minimum": 0, "maximum": 12}, range(13)),
        ({"type": "integer", "minimum": -110, "maximum": 110}, range(-110, 111)),
        ({"enum": [[0, 0], [0, -1]]}, [[0, 0], [0, -1]]),
        ({"enum": ["-0", 'a"-0 ', "b\\", 0]}, ["-0", 'a"-0 ', "b\\", 0]),
    ],
)
def test_each_value_has_exactly_one_token_sequence(vocabulary, field, expected_values):
    replies = list_replies(compile_field(vocabulary, field))
    assert sorted(replies) == sorted(json.dumps({"a": value}) for value in expected_values)


@pytest.mark.parametrize("minimum", [0, -1])
def test_sampled_real_numbers_exclude_negative_zero(vocabulary, minimum):
    constraint = compile_field(vocabulary, {"type": "number", "minimum": minimum, "maximum": 1})
    rng = random.Random(0)
    samples = [constraint.random_tokens(rng, 12) for _ in range(200)]
    texts = [b"".join(map(vocabulary.spelling, s[:-1])) for s in samples if s[-1] == vocabulary.end]
    negatives = [json.loads(text)["a"] for text in texts if b"-" in text]
    assert bool(negatives) == (minimum < 0) and all(negatives)
    assert constraint.allows('{"a": 0}') and not constraint.allows('{"a": -0.0}')
