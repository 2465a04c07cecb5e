"""The least that GRPO needs: prompts, and a function that scores a reply."""

import copy
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from grpo_course.core.capabilities import Conversational, HearsReplies
from grpo_course.core.env import Action, Env, Step
from grpo_course.core.episodes import Messages
from grpo_course.core.replies import Reply
from grpo_course.envs.grading import Function, Grader, get_reference_reply, validate_answers
from grpo_course.envs.multiple_choice import append_options, resolve_answers
from grpo_course.envs.rows import (
    FEWEST_PROMPTS,
    as_lines,
    by_count,
    messages_of,
    split_of_seed,
    split_rows,
    standard_row,
    text_of,
)
from grpo_course.envs.scorers import SCORERS, Row, choice, final_answer, parse_options
from grpo_course.envs.tables import read_splits
from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import code_digest, digest

CONSTANT_CANDIDATE_COUNT = 10
MARKED_ANSWER_TEMPLATES = ("\\boxed{{{}}}", "<answer>{}</answer>", "#### {}")  # a user's scorer may need one


class FreeText(Action):
    text: str


class QuestionEnv(Env):
    """One turn of free text, about a row that has a `prompt`. The reward is also the score."""

    action_schema: Any = FreeText
    row: Row

    def row_for(self, seed: int) -> Row:
        raise NotImplementedError

    def grade(self, reply: str) -> float:
        raise NotImplementedError

    def training_rows(self) -> Sequence[Row]:
        raise NotImplementedError

    def reset(self, seed: int) -> str:
        self.row = self.row_for(seed)
        self.earned = 0.0
        return text_of(self.row)

    def step(self, reply: str) -> Step:
        if not reply.strip():
            return Step("", 0.0, True, problems=("empty",), error="the reply is empty")
        self.earned = self.grade(reply)
        return Step("", self.earned, True, action={"text": reply})

    def reply_schema(self) -> None:
        return None

    def blind_plans(self) -> list[list[Any]]:
        """Return the candidates for `constant`. The search keeps the best under this environment's scorer."""
        counts = Counter(self.list_training_answers())
        answers = [answer for answer, _ in counts.most_common(CONSTANT_CANDIDATE_COUNT)]
        marked = [template.format(answer) for answer in answers[:1] for template in MARKED_ANSWER_TEMPLATES]
        return [[reply] for reply in dict.fromkeys([*answers, *marked])]

    def list_training_answers(self) -> list[str]:
        """Return each training row's answer, in every form that a reply could give it."""
        return [
            final_answer(str(row["answer"])) for row in self.training_rows() if row.get("answer") is not None
        ]

    def score(self) -> float:
        return self.earned

    def fork(self) -> Self:
        return copy.copy(self)


class PromptsEnv(QuestionEnv, Conversational, HearsReplies):
    """Rows, each with a `prompt`, and a function that scores a reply to one.

    `rows` is a list, a `Dataset`, a `DatasetDict`, a file's path or a name on the Hub. `reward` is a ready
    scorer's name, such as "number"; a function `(reply, row)`; or one in TRL's form. Given a list of those,
    training pays their weighted sum, and the first is the score that the verdict uses.

    Rows are split by prompt, so that validation and the test never meet one that was trained on. Rows that
    share a prompt are all kept, in one split.
    """

    name = "prompts"
    reply_tokens = 64
    score_is_a_share = False

    def __init__(
        self,
        rows: Any,
        reward: Function | Sequence[Function],
        system_prompt: str = "",
        *,
        weights: Sequence[float] | None = None,
        prompt_column: str = "prompt",
        answer_column: str = "answer",
        load_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.grader = Grader(reward, weights)
        self.reward = self.grader.functions[0]
        self.score_name = self.grader.names[0]
        self.penalties = self.grader.terms
        self.system_prompt = system_prompt
        columns = {"prompt": prompt_column, "answer": answer_column}
        records = read_splits(rows, prompt_column, **(load_options or {}))
        self.located_rows: list[tuple[str, Any]] = []  # every row, after its location in the source
        self._given = {}
        for split, split_records in records.items():
            located = [(location, standard_row(location, row, columns)) for location, row in split_records]
            self.located_rows += located
            self._given[split] = [row for _, row in located]
        for scorer in SCORERS.values():
            if scorer in self.grader.functions:
                validate_answers(self.located_rows, scorer)
        self.rows = self._split_choice_rows() if choice in self.grader.functions else split_rows(self._given)
        self._reads_system = True
        self.reset(0)

    @classmethod
    def from_file(
        cls, path: str | Path, reward: Function | Sequence[Function], system_prompt: str = ""
    ) -> Self:
        """Read a spreadsheet, parquet or JSON file. Each row has a `prompt` and the columns of `reward`."""
        return cls(path, reward, system_prompt)

    def _split_choice_rows(self) -> dict[str, list[Row]]:
        """Split by the question alone, so that a test question is never trained on with reordered options.

        If there are few distinct questions ("Which is the odd one out?"), the options identify a row.
        """
        resolve_answers(self.located_rows)
        rows = [row for _, row in self.located_rows]
        if len(set(map(text_of, rows))) < FEWEST_PROMPTS:
            append_options(rows, self.system_prompt)
            return split_rows(self._given)
        splits = split_rows(self._given)
        append_options(rows, self.system_prompt)
        return splits

    def list_training_answers(self) -> list[str]:
        """For a row with options, add the correct option's label and text, whichever scorer is in use."""
        answers = super().list_training_answers()
        for row in self.training_rows():
            with suppress(CourseError):  # a user's scorer may give these columns another meaning
                if (options := parse_options(row)).texts:
                    label = get_reference_reply(row, choice)
                    answers += [label, options.texts[options.labels.index(label)]]
        return answers

    @property
    def grades_every_reply(self) -> bool:
        """Whether empty and truncated replies are graded too, as TRL does for a function in its form."""
        return any(self.grader.trl)

    def seeds(self, split: str, count: int) -> range:
        """No more than the split has rows: a repeat would make an interval look surer than it is."""
        return super().seeds(split, count)[: len(self.rows[split])]

    def row_for(self, seed: int) -> Row:
        rows = self.rows[split_of_seed(seed)]
        return rows[seed % len(rows)]

    def training_rows(self) -> Sequence[Row]:
        return self.rows["train"]

    def dataset_row(self) -> Row:
        return self.row

    def reset(self, seed: int) -> str:
        self.said: Messages = []  # since the prompt
        self.parts: dict[str, float] = {}
        self._tokens: Sequence[int] = ()
        return super().reset(seed)

    def conversation(self) -> Messages:
        return self._opening() + self.said

    def retell(self, exchange: Messages) -> Messages:
        """A transcript of a training prompt gets that row's own system prompt and examples too."""
        if not self._reads_system:  # version 1 showed one turn at a time
            return super().retell(exchange[-1:])
        row = self._by_text.get(exchange[0]["content"], {"prompt": exchange[:1]})
        return messages_of(row, self.system_prompt) + exchange[1:]

    @cached_property
    def _by_text(self) -> dict[str, Row]:
        return {text_of(row): row for row in self.rows["train"]}

    def _opening(self) -> Messages:
        return messages_of(
            self.row if self._reads_system else {"prompt": self.row["prompt"]}, self.system_prompt
        )

    def hear(self, reply: Reply) -> Step:
        """As in TRL, a function in its form also grades what was cut off. The penalty for that is added."""
        self._tokens = reply.tokens
        if not reply.truncated:
            return self.step(reply.text)
        if self.grades_every_reply:
            return replace(self.step(reply.text), problems=("truncated",))
        return self.forfeit("truncated", "the reply ran out of tokens")

    def step(self, reply: str) -> Step:
        if not (reply.strip() or self.grades_every_reply):
            return self.forfeit("empty", "the reply is empty")
        self.earned = self.grade(reply)
        return Step("", min(1.0, max(0.0, self.earned)), True, self.parts, {"text": reply})

    def forfeit(self, problem: str, why: str) -> Step:
        """End with no answer. Where rewards may be negative 0 could be a prize, so silence is graded."""
        self.earned = self.grade("") if self.grades_every_reply else 0.0
        return Step("", 0.0, True, self.parts, problems=(problem,), error=why)

    def grade(self, reply: str) -> float:
        completion = [*self.said, {"role": "assistant", "content": reply}]
        score, self.parts = self.grader(self.row, self._opening(), completion, self._tokens)
        return score

    def depends_on(self) -> dict[str, str]:
        found = {"the prompts": digest(as_lines(self._given)), "the scorer": code_digest(self.reward)}
        others = [list(map(code_digest, self.grader.functions[1:])), list(map(float, self.grader.weights))]
        return super().depends_on() | found | {"the other scorers, or their weights": digest(others)}

    def as_in_version_1(self) -> Self:
        """It took the last row of each prompt, shuffled those into splits, and read no `system` column."""
        old = self.fork()
        unique = list({text_of(row): row for row in self._given["train"]}.values())
        random.Random(0).shuffle(unique)
        old.rows = by_count([[row] for row in unique])
        old._reads_system = False
        return old
