"""The model's odds at the places where it has a say: to sample a reply by, and to take the loss from.

Both go through `_logits`, so the loss uses the very distribution that was sampled. Free text is the case in
which every place is a choice among all tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from grpo_course.engine.constraints import Choice, Constraint
from grpo_course.engine.fast.sampling import check_finite
from grpo_course.engine.logprobs import compute_statistics, pad_by_reply

if TYPE_CHECKING:
    from grpo_course.engine.engines import StockEngine, Tokens

LIKELIEST = 4  # in free text, how many tokens count as the choices that exploration keeps open
Place = tuple[tuple[int, ...], Choice | None]  # the tokens so far, and what may follow them


def _logits(
    engine: "StockEngine", places: Sequence[Place], sampling: bool = False, for_gradient: bool = False
) -> tuple[Tensor, np.ndarray | None]:
    """Logits, (places, columns), with minus infinity for what a place does not allow.

    Also the token that each column stands for. Only those rows of the output layer are computed, unless some
    place is free text; then there is a column for every token, and this is None.
    """
    choices = [choice for _, choice in places]
    sets = [choice.allowed for choice in choices if choice and choice.few]
    columns = np.unique(np.concatenate(sets)) if len(sets) == len(places) else None
    logits = engine.next_logits([tokens for tokens, _ in places], columns, sampling, for_gradient)
    if any(choices):
        barred = np.zeros(logits.shape, dtype=bool)
        for row, choice in zip(barred, choices, strict=True):
            if choice:
                row[:] = True
                row[choice.allowed if columns is None else columns.searchsorted(choice.allowed)] = False
        logits = logits.masked_fill(torch.from_numpy(barred).to(logits.device), -torch.inf)
    return logits, columns


@torch.no_grad()
def sample_constrained(
    engine: "StockEngine",
    prompts: "Tokens",
    constraints: Sequence[Constraint],
    most_choices: int,
    temperature: float,
    for_gradient: bool,
) -> list[list[int]]:
    """One reply per prompt, with a pass of the model per choice and none for what is forced."""
    uniforms = 1 - torch.rand(len(prompts), most_choices) if temperature else None
    replies = [list(constraint.opening.forced) for constraint in constraints]
    waiting = {row: c.opening.choice for row, c in enumerate(constraints) if c.opening.choice}

    for number in range(most_choices):
        if not waiting:
            break
        engine.extend_rows([[*p, *r] for p, r in zip(prompts, replies, strict=True)], most_choices)
        places = _Places()
        rows = [places.add(prompts[row], replies[row], choice) for row, choice in waiting.items()]
        logits, columns = _logits(engine, list(places), True, for_gradient)
        table = logits.div_(temperature or 1.0).log_softmax(-1)
        check_finite(table)
        if uniforms is None:
            picks = table.argmax(-1)[rows].tolist()
        else:
            cumulative = table.exp().cumsum(-1)[rows]
            thresholds = uniforms[list(waiting), number].to(table.device) * cumulative[:, -1]
            picks = torch.searchsorted(cumulative, thresholds[:, None])[:, 0].tolist()
        for (row, choice), pick in zip(list(waiting.items()), picks, strict=True):
            token = pick if columns is None else int(columns[pick])
            stretch = choice.after(token)
            replies[row] += [token, *stretch.forced]
            if stretch.choice:
                waiting[row] = stretch.choice
            else:
                del waiting[row]
    return replies


@dataclass(frozen=True)
class Reading:
    """Figures for each token of each reply, (replies, tokens). All are 0 where a token was forced."""

    logps: Tensor
    entropy: Tensor  # of the choice that the token was; it has no gradient
    most_entropy: Tensor  # what that would be if the open choices were equally likely
    pull: Tensor  # the cross-entropy from those equal odds to the model's: -mean(log p)

    @classmethod
    def from_statistics(cls, statistics: Tensor) -> "Reading":
        logps, entropy, max_entropy, cross_entropy = statistics
        return cls(logps, entropy.detach(), max_entropy.detach(), cross_entropy)


def chosen_places(reply: Sequence[int], constraint: Constraint | None) -> list[tuple[int, Choice | None]]:
    return list(constraint.choices(reply)) if constraint else [(place, None) for place in range(len(reply))]


def read(
    engine: "StockEngine",
    prompts: "Tokens",
    replies: "Tokens",
    constraints: Sequence[Constraint | None],
    temperature: float,
) -> Reading:
    """How the model, as it is now, sees replies that were sampled under these constraints."""
    if not any(constraints):
        statistics = engine.compute_token_statistics(prompts, replies, temperature, LIKELIEST)
        return Reading.from_statistics(pad_by_reply(statistics, replies))
    places = _Places()
    width = max(map(len, replies))
    cells = list[int]()
    rows = list[int]()
    tokens = list[int]()
    for number, (prompt, reply, constraint) in enumerate(zip(prompts, replies, constraints, strict=True)):
        for place, choice in chosen_places(reply, constraint):
            cells.append(number * width + place)
            rows.append(places.add(prompt, reply[:place], choice))
            tokens.append(reply[place])
    blank = torch.zeros(len(replies) * width, device=engine.model.device)
    if not places:  # the schema left no choice, but a backward pass still needs something to start from
        blank = blank + 0 * engine.next_logits(prompts[:1], np.zeros(1, dtype=int)).sum()
        return Reading(*[blank.view(-1, width)] * 4)

    logits, columns = _logits(engine, list(places))
    # The candidates are all the allowed tokens, or the likeliest few inside a string.
    counts = [len(choice.allowed) if choice and choice.few else LIKELIEST for _, choice in places]
    said = tokens if columns is None else columns.searchsorted(tokens).tolist()
    indices = torch.tensor([rows, said, cells], device=logits.device)
    statistics = compute_statistics(logits, temperature, indices[0], indices[1], counts)
    return Reading.from_statistics(
        blank.repeat(4, 1).index_copy(1, indices[2], statistics).view(4, -1, width)
    )


class _Places(list[Place]):
    """The distinct places of a batch: the replies of a group share most of theirs."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: dict[tuple[tuple[int, ...], Constraint | None], int] = {}

    def add(self, prompt: Sequence[int], said: Sequence[int], choice: Choice | None) -> int:
        tokens = (*prompt, *said)
        number = self.numbers.setdefault((tokens, choice.constraint if choice else None), len(self))
        if number == len(self):
            self.append((tokens, choice))
        return number
