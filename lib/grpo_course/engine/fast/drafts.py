"""Guess how a reply goes on, so that one pass of the model can check many tokens."""

from collections import Counter
from collections.abc import Collection, Sequence

CONTEXTS = (1, 3, 16)  # how many tokens a guess looks back. The longest that has been seen decides.
START = -1  # stands before a reply's first token
EVEN_ROWS = 7  # with this many unfinished replies, a guess at even odds just pays for itself
EVEN_ROWS_COMPILED = 3  # the same on the compiled kernels, where starting a pass costs less
LONGEST_DRAFT = 48
MOST_CONTEXTS = 50_000


class Drafter:
    """Learns from past replies what usually comes next, such as the rest of a JSON key."""

    def __init__(self, even_rows: int = EVEN_ROWS) -> None:
        self.even_rows = even_rows
        self.followers: dict[tuple[int, ...], Counter[int]] = {}

    def learn(self, reply: Sequence[int]) -> None:
        if len(self.followers) > MOST_CONTEXTS:
            self.followers.clear()
        said = [START]
        for token in reply:
            for context in _contexts(said):
                self.followers.setdefault(context, Counter())[token] += 1
            said.append(token)

    def state_dict(self) -> dict[tuple[int, ...], dict[int, int]]:
        return {context: dict(counts) for context, counts in self.followers.items()}

    def load_state_dict(self, state: dict[tuple[int, ...], dict[int, int]]) -> None:
        self.followers = {context: Counter(counts) for context, counts in state.items()}

    def draft(self, reply: Sequence[int], room: int, stop: Collection[int], rows: int = 1) -> list[int]:
        """The next tokens, for as long as they are likely enough to be all right.

        A wrong token wastes a row of a pass, and a right one saves this reply's share of a whole pass. So the
        fewer the `rows` that are unfinished, the longer the odds that are worth taking.
        """
        said = [START, *reply]
        guess = list[int]()
        chance = 1.0
        while len(guess) < min(room, LONGEST_DRAFT):
            token, odds = self._likeliest(said)
            chance *= odds
            if chance < rows / (rows + self.even_rows) or token in stop:
                break
            guess.append(token)
            said.append(token)
        return guess

    def _likeliest(self, said: Sequence[int]) -> tuple[int, float]:
        """The next token and its chance. What a shorter context says counts as one more sighting."""
        best, chance = START, 0.0
        for context in _contexts(said):
            if seen := self.followers.get(context):
                ((token, count),) = seen.most_common(1)
                best, chance = token, (count + (chance if token == best else 0)) / (seen.total() + 1)
        return best, chance


def _contexts(said: Sequence[int]) -> list[tuple[int, ...]]:
    return list(dict.fromkeys(tuple(said[-size:]) for size in CONTEXTS))
