"""A reasoning-gym task, as `reasoning-gym:NAME`."""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from grpo_course.core.env import Step
from grpo_course.core.replies import without_thinking
from grpo_course.core.rewards import WORDINESS
from grpo_course.envs.prompts import QuestionEnv
from grpo_course.envs.rows import split_of, split_of_seed
from grpo_course.envs.scorers import Row, final_answer, last_number, stated_answer
from grpo_course.support.errors import CourseError
from grpo_course.support.extras import require

TRIES = 200  # questions that a seed may draw, to find one of its own split
DATASET_SIZE = 10  # some tasks generate every item when the dataset is created
NON_ANSWERS = ("I do not know", "zzz")
ROWS_FOR_CONSTANT = 300
REMINDER = "Just give the answer, no explanation."  # a small model hardly heeds its system prompt
ROWS_FOR_LENGTH = 30  # a reply may be as long as the longest of these training answers, at no cost
CHARACTER_COST = 0.005
MOST_COST = 0.25  # so a right answer always beats a wrong one, and either beats a reply that was cut off


class ReasoningEnv(QuestionEnv):
    """A reply scores 1 if the task's own scorer gives its answer full marks, and otherwise 0.

    Those scorers want the bare answer, so it is taken out of the reply first. Their part marks are left out,
    as the usual one pays "120" two thirds for 12. An easy task repeats its questions, so each belongs to one
    split. Options go to the task's configuration.

    Training also charges for `wordiness`, which the score ignores. Without that, a model varies its phrasing
    around one fixed answer. This passes for exploring, and makes each step several times as slow.
    """

    system_prompt = "Give only the answer, in one short line. Do not explain."
    reply_tokens = 48
    penalties = (WORDINESS,)

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__()
        self.name = f"reasoning-gym:{name}"
        self.options = options
        self.questions = self._create_dataset(0)
        self._row = functools.lru_cache(4096)(self._draw)
        rows = [self._row(seed) for seed in range(ROWS_FOR_LENGTH)]
        self.free_characters = max(len(str(row["answer"])) for row in rows)
        self.reply_tokens = max(self.reply_tokens, self.free_characters + 1)
        self.scorer_error_count = 0
        self.compares_text = any(self._is_accepted(text, row) for text in NON_ANSWERS for row in rows[:5])
        if self.compares_text:
            self.note = f"The scorer of {name} accepts any reply, so answers are compared with the reference."
        self.reset(0)

    def _create_dataset(self, seed_offset: int) -> Any:
        library = require("reasoning_gym", "reasoning-gym")
        name = self.name.removeprefix("reasoning-gym:")
        try:
            seed = self.options.get("seed", 0) + seed_offset
            return library.create_dataset(name, **(self.options | {"seed": seed, "size": DATASET_SIZE}))
        except Exception as failure:  # an unknown name or option, or an assertion about a value
            raise CourseError(f"reasoning-gym can't make {name}: {failure}") from failure

    def _generate_entry(self, index: int) -> Row:
        """Most tasks generate any index on demand. The others need a dataset for each range of indices."""
        try:
            return self.questions[index]
        except IndexError:
            return self._create_dataset(index)[index // TRIES % DATASET_SIZE]

    def _is_accepted(self, answer: str, row: Row) -> bool:
        try:
            return self.questions.score_answer(answer, row) >= 1
        except Exception:  # some scorers raise on an answer that they can't parse
            self.scorer_error_count += 1
            return False

    def reset(self, seed: int) -> str:
        self.scorer_error_count = 0
        return super().reset(seed)

    def metrics(self) -> dict[str, float]:
        return {"scorer errors": float(self.scorer_error_count > 0 and not self.earned)}

    def row_for(self, seed: int) -> Row:
        return self._row(seed)

    def _draw(self, seed: int) -> Row:
        cause = "it has too few different questions to hold any out. Make it larger"
        for attempt in range(TRIES):
            try:
                entry = self._generate_entry(seed * TRIES + attempt)
            except Exception as failure:  # some generators fail on a few indices
                cause = f"its generator raised {failure!r}"
                continue
            if split_of(entry["question"]) == split_of_seed(seed):
                return {**entry, "prompt": f"{entry['question'].strip()}\n{REMINDER}"}
        raise CourseError(f"{self.name} gave no question for seed {seed} in {TRIES} attempts: {cause}.")

    def training_rows(self) -> Sequence[Row]:
        return [self._row(seed) for seed in range(ROWS_FOR_CONSTANT)]

    def step(self, reply: str) -> Step:
        extra = max(0, len(without_thinking(reply).strip()) - self.free_characters)
        return replace(super().step(reply), parts={WORDINESS: -min(MOST_COST, CHARACTER_COST * extra)})

    def grade(self, reply: str) -> float:
        expected = str(self.row["answer"])
        answers = [final_answer(reply), stated_answer(reply), without_thinking(reply).strip()]
        if _is_number(expected) and (said := last_number(answers[0])) is not None:
            answers.append(expected if said == last_number(expected) else str(said))
        if self.compares_text:
            return float(expected.casefold() in map(str.casefold, answers))
        return float(any(self._is_accepted(answer, self.row) for answer in dict.fromkeys(answers)))

    def depends_on(self) -> dict[str, str]:
        return super().depends_on() | {"the environment's options": json.dumps(self.options, sort_keys=True)}


def _is_number(text: str) -> bool:
    return text.removeprefix("-").replace(".", "", 1).isdecimal()
