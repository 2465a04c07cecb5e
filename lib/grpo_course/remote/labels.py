"""Tell the labels that a server puts on an episode, such as its number, from what the episode shows."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from grpo_course.remote.links import Message

Place = tuple[str, ...]  # the keys that lead to a value, through any lists
BOOKKEEPING = ("metadata", "done", "reward", "episode_id", "session_id", "timestamp")
FEWEST_RISES = 6  # values that rise this often in a row are a counter or a clock, and not chance

_NAME = re.compile(
    r"((episode|session|game|run|request|trace)_?)?(uu)?id|(elapsed|latency)\w*", re.IGNORECASE
)
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)
_NUMBERED = re.compile(r"\b(episode|session|game|run)[ :#]{1,3}\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Labels:
    """Fields to leave out, and texts to take an episode's number out of."""

    fields: frozenset[Place] = frozenset()
    texts: frozenset[Place] = frozenset()

    @property
    def names(self) -> list[str]:
        numbers = [f"the number in {'.'.join(place) or 'the text'}" for place in self.texts]
        return sorted([*map(".".join, self.fields), *numbers])

    def strip(self, answer: Message) -> Message:
        """An answer without what may change from one play to the next and means nothing."""
        seen = answer.get("observation")
        if isinstance(seen, dict):
            seen = {name: value for name, value in seen.items() if name not in BOOKKEEPING}
        seen = self._without(seen, ())
        return {"observation": seen, "reward": answer.get("reward"), "done": bool(answer.get("done"))}

    def _without(self, value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            kept = (key for key in value if (*place, key) not in self.fields)
            return {key: self._without(value[key], (*place, key)) for key in kept}
        if isinstance(value, list):
            return [self._without(item, place) for item in value]
        return _NUMBERED.sub(r"\1", value) if place in self.texts and isinstance(value, str) else value


def find_labels(plays: Sequence[tuple[int, Sequence[Message]]]) -> Labels:
    """`plays` are seeds with what they showed, in the order of play. Each seed is there more than once."""
    seen: dict[Place, dict[int, list[tuple[int, Any]]]] = defaultdict(lambda: defaultdict(list))
    for seed, shown in plays:
        for turn, answer in enumerate(shown):
            for place, value in dict(leaves(answer["observation"])).items():
                seen[place][turn].append((seed, value))
    fields = set()
    texts = set()
    for place, turns in seen.items():
        if not (unsteady := [own for own in turns.values() if not _steady(own)]):
            continue
        if all(
            _steady([(seed, _NUMBERED.sub(r"\1", str(value))) for seed, value in own]) for own in unsteady
        ):
            texts.add(place)
        elif place and _is_label(place[-1], [[value for _, value in own] for own in unsteady]):
            fields.add(place)
    # If nothing else is shown, what looked like a label is the episode itself.
    return Labels(frozenset(fields if fields != seen.keys() else ()), frozenset(texts))


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, (*place, key))
    elif isinstance(value, list):
        for inner in value:
            yield from leaves(inner, place)
    else:
        yield place, value


def _steady(values: Sequence[tuple[int, Any]]) -> bool:
    last = dict(values)
    return all(last[seed] == value for seed, value in values)


def _is_label(name: str, series: Sequence[Sequence[Any]]) -> bool:
    if _NAME.fullmatch(name) or all(_UUID.fullmatch(str(value)) for own in series for value in own):
        return True
    rises = [_rises(a, b) for own in series for a, b in pairwise(own)]
    return len(rises) >= FEWEST_RISES and all(rises)


def _rises(first: Any, second: Any) -> bool:
    """Numbers, and single words with numbers in them, such as `ep-9` or a time of day."""
    if isinstance(first, str) and isinstance(second, str):
        a, b = ([(len(run), run) for run in re.findall(r"\d+", text)] for text in (first, second))
        return len(f"{first} {second}".split()) == 2 and a < b
    return isinstance(first, int | float) and isinstance(second, int | float) and first < second
