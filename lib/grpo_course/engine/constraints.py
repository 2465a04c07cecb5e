"""Which tokens may come next in a reply that has to fit a JSON Schema. llguidance works that out.

A reply is a walk through a tree. Each `Choice` is a place where the model has a say, and between two of them
lie tokens that the schema forces, such as a key's name. The tree is built as it is walked.

An export carries a copy of this file, so it imports nothing of the course but its error class.
"""

import functools
import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher

from grpo_course.support.errors import CourseError

FEW = 256  # a choice among more tokens than this is free text, as inside a string
KEPT_SCHEMAS = 2048
KEPT_CHOICES = 20_000
# One spelling of each action, the one that `json.dumps` gives. `lenient` lets through a keyword that no
# grammar can hold, such as uniqueItems: the environment still checks it, and counts a reply that breaks it.
STYLE: Any = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False, "lenient": True}
Barred = tuple[bytes, ...]  # what the rest of a reply may not begin with
Options = tuple[np.ndarray, dict[int, Barred]]  # the allowed tokens, and what is barred after each
NEGATIVE_ZERO = re.compile(rb"(?<![eE])-0(\.0+)?[^\d.]")
NUMBER_SUFFIX = re.compile(rb"([eE]|(?<![eE])-(0(\.0*)?)?)\Z")
CLOSED_STRING = re.compile(rb'"([^"\\]|\\.)*"', re.DOTALL)
MAX_LEADING_ZEROS = 20


@functools.lru_cache(2**16)
def advance_lexer(state: bytes, text: bytes) -> bytes | None:
    """Return the lexer state after `text`, or None if `text` completes a negative zero.

    llguidance accepts `-0` wherever a schema allows 0, even in an enum, and has no option against it. The
    state is the shortest suffix that matters: an open string, an exponent, or a prefix of `-0.0`.
    """
    outside, quote, inside = CLOSED_STRING.sub(b" ", state + text).partition(b'"')
    if NEGATIVE_ZERO.search(outside + quote):
        return None
    if quote:
        return quote + b"\\" * ((len(inside) - len(inside.rstrip(b"\\"))) % 2)
    return suffix[0] if (suffix := NUMBER_SUFFIX.search(outside)) else b""


@dataclass(frozen=True)
class Stretch:
    """Forced tokens, and the choice that follows them. With none, they end in the end-of-turn token."""

    forced: list[int]
    choice: "Choice | None"


class Choice:
    """A place where more than one token is allowed."""

    def __init__(self, constraint: "Constraint", matcher: LLMatcher, state: bytes, options: Options) -> None:
        self.constraint = constraint
        self.matcher = matcher
        self.state = state
        (self.allowed, self.barred) = options
        self.few = len(self.allowed) <= FEW
        self._after: dict[int, Stretch] = {}

    def after(self, token: int) -> Stretch:
        if token in self._after:
            return self._after[token]
        stretch = self.constraint.stretch(self.matcher, self.state, token, self.barred.get(token, ()))
        if self.few and self.constraint.room_for_a_choice():
            self._after[token] = stretch
        return stretch


class Vocabulary:
    """A tokenizer as llguidance reads it, with the constraints that have been compiled for it."""

    def __init__(self, tokenizer: Any) -> None:
        from llguidance.hf import (
            from_tokenizer,  # it imports transformers, which `check_schema` has no need of
        )

        try:
            self.tokens = from_tokenizer(tokenizer)
        except ValueError as failure:
            raise CourseError(
                f"Constrained decoding can't read this model's tokenizer ({failure}). Set decoding=free."
            ) from failure
        self.end = self.tokens.eos_token
        self.kept_choices = 0
        spellings = [self.tokens.decode_bytes([token]) for token in range(self.tokens.vocab_size)]
        self.spelling = spellings.__getitem__
        self.has_minus = np.array([b"-" in spelling for spelling in spellings])
        # SentencePiece has a fallback token for every byte, such as <0x31> beside "1".
        pieces = tokenizer.get_vocab()
        fallbacks = {pieces[name] for byte in range(256) if (name := f"<0x{byte:02X}>") in pieces}
        tokens = sorted(range(len(spellings)), key=lambda token: token not in fallbacks)
        self.byte_tokens = {spellings[token]: token for token in tokens if len(spellings[token]) == 1}
        pairs = [(token, self.byte_tokens.get(spellings[token], token)) for token in fallbacks]
        self.duplicates, self.originals = np.array([p for p in pairs if p[0] != p[1]], int).reshape(-1, 2).T
        self._compiled = functools.lru_cache(KEPT_SCHEMAS)(lambda text: Constraint(self, text))
        self._last: tuple[Any, Any] = None, None

    def constraint(self, schema: dict[str, Any]) -> "Constraint":
        if schema != self._last[0]:  # most environments have only one, and ask for it at every turn
            text = json.dumps(schema, default=plain)
            self._last = json.loads(text), self._compiled(text)
        return self._last[1]


def plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise CourseError(f"A reply's schema must be JSON, and this one holds {value!r}.")


class Constraint:
    """The replies that fit one schema."""

    def __init__(self, vocabulary: Vocabulary, schema: str) -> None:
        self.vocabulary = vocabulary
        # For 0.0 in an enum, llguidance would accept any number of zeros after the point.
        integer_zeros = json.dumps(json.loads(schema, parse_float=lambda text: float(text) or 0))
        grammar = LLMatcher.grammar_from_json_schema(integer_zeros, overrides=STYLE)
        self._matcher = LLMatcher(vocabulary.tokens, grammar, log_level=0)
        self.allows = functools.lru_cache(4096)(self._allows)
        _check(self._matcher)

    @cached_property
    def opening(self) -> Stretch:
        return self.stretch(self._matcher, b"", None, ())

    def room_for_a_choice(self) -> bool:
        self.vocabulary.kept_choices += 1
        return self.vocabulary.kept_choices <= KEPT_CHOICES

    def stretch(self, matcher: LLMatcher, state: bytes, token: int | None, barred: Barred) -> Stretch:
        """What follows `token`. The matcher itself is left as it is."""
        matcher = matcher.deep_copy()
        forced = list[int]()
        while token != self.vocabulary.end:
            if token is not None:
                state = self._consume_token(matcher, state, token)
            allowed, after = options = self._options(matcher, state, barred)
            if len(allowed) > 1:
                return Stretch(forced, Choice(self, matcher, state, options))
            token = int(allowed[0])
            barred = after[token]
            forced.append(token)
        return Stretch(forced, None)

    def _consume_token(self, matcher: LLMatcher, state: bytes, token: int) -> bytes:
        matcher.consume_token(token)
        return advance_lexer(state, self.vocabulary.spelling(token)) or b""

    def _get_allowed_tokens(self, matcher: LLMatcher, state: bytes) -> np.ndarray:
        """The matcher's tokens, without duplicate byte tokens and those that lead only to a negative zero."""
        vocabulary = self.vocabulary
        mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
        _check(matcher)
        mask[vocabulary.duplicates[mask[vocabulary.originals]]] = False
        for token in np.flatnonzero(mask if state.startswith(b"-") else mask & vocabulary.has_minus).tolist():
            mask[token] = self._can_avoid_negative_zero(matcher, state, [token])
        return np.flatnonzero(mask)

    def _can_avoid_negative_zero(self, matcher: LLMatcher, state: bytes, tokens: list[int]) -> bool:
        """`state` precedes the last of `tokens`. While that leaves a prefix of `-0.0`, try each next byte."""
        after = advance_lexer(state, self.vocabulary.spelling(tokens[-1]))
        if after is None or not after.startswith(b"-"):
            return after is not None
        candidates = ([*tokens, self.vocabulary.byte_tokens[bytes([byte])]] for byte in b"1234567890.")
        return len(tokens) < MAX_LEADING_ZEROS and any(
            matcher.validate_tokens(longer) == len(longer)
            and self._can_avoid_negative_zero(matcher, after, longer)
            for longer in candidates
        )

    def _options(self, matcher: LLMatcher, state: bytes, barred: Barred) -> Options:
        """The tokens that the schema allows here, less those that only respell what another one says.

        "north" can be spelled n-orth, no-rth or north. Those are one action, and a model that spreads its
        odds over them only seems to explore. So after "no", "rth" is barred: the longer token was there to
        be taken. A token that can go on in no other way is dropped.
        """
        allowed = self._get_allowed_tokens(matcher, state)
        if len(allowed) > FEW:
            return allowed, {}
        spelled = {token: self.vocabulary.spelling(token) for token in allowed.tolist()}
        longer = (*barred, *spelled.values())
        after = {}
        for token, own in spelled.items():
            if not own.startswith(barred):
                rest = tuple(
                    text[len(own) :] for text in longer if own and text != own and text.startswith(own)
                )
                if not rest or self._goes_on(matcher, state, token, rest):
                    after[token] = rest
        return np.array(list(after), dtype=int), after

    def _goes_on(self, matcher: LLMatcher, state: bytes, token: int, barred: Barred) -> bool:
        ahead = matcher.deep_copy()
        state = self._consume_token(ahead, state, token)
        # One token that is clear of everything barred settles it, without looking further ahead.
        spelled = map(self.vocabulary.spelling, self._get_allowed_tokens(ahead, state).tolist())
        clear = any(
            not own.startswith(barred) and not any(b.startswith(own) for b in barred) for own in spelled
        )
        return clear or len(self._options(ahead, state, barred)[0]) > 0

    def choices(self, reply: Sequence[int]) -> Iterator[tuple[int, Choice]]:
        """The place in a reply of each token that was chosen, with the choice that it was."""
        place = len(self.opening.forced)
        choice = self.opening.choice
        while choice and place < len(reply):
            yield place, choice
            stretch = choice.after(reply[place])
            place = place + 1 + len(stretch.forced)
            choice = stretch.choice

    def next_tokens(self, reply: Sequence[int]) -> list[int]:
        """What may follow the start of a reply: for `prefix_allowed_tokens_fn` in transformers."""
        place = 0
        stretch = self.opening
        while place + len(stretch.forced) < len(reply) and stretch.choice:
            place += len(stretch.forced) + 1
            stretch = stretch.choice.after(reply[place - 1])
        if forced := stretch.forced[len(reply) - place :]:
            return forced[:1]
        return stretch.choice.allowed.tolist() if stretch.choice else [self.vocabulary.end]

    def random_tokens(self, rng: random.Random, most_choices: int) -> list[int]:
        """Toss for each choice."""
        tokens = list(self.opening.forced)
        choice = self.opening.choice
        for _ in range(most_choices):
            if choice:
                tokens.append(int(rng.choice(choice.allowed)))
                stretch = choice.after(tokens[-1])
                tokens = tokens + stretch.forced
                choice = stretch.choice
        return tokens

    def _allows(self, text: str) -> bool:
        tokens = [*self.vocabulary.tokens.tokenize_str(text), self.vocabulary.end]
        has_negative_zero = advance_lexer(b"", f"{text} ".encode()) is None
        return not has_negative_zero and self._matcher.validate_tokens(tokens) == len(tokens)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise _refusal(matcher.get_error())


def check_schema(schema: dict[str, Any]) -> None:
    """Raise now, with no tokenizer, what compiling it would."""
    grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema, default=plain), overrides=STYLE)
    if problem := LLMatcher.validate_grammar(grammar):
        raise _refusal(problem)


def _refusal(problem: str) -> CourseError:
    cause = problem.splitlines()[0]
    return CourseError(f"Can't constrain replies to this schema: {cause}. Mend it, or set decoding=free.")
