"""Checks of a dataset's rows. They run before training, so that no row fails in mid-run."""

import math
import time
import warnings
from collections.abc import Iterator

from grpo_course.core.agent import Agent
from grpo_course.core.episodes import Episode
from grpo_course.envs.grading import format_locations
from grpo_course.envs.prompts import MARKED_ANSWER_TEMPLATES, PromptsEnv
from grpo_course.envs.scorers import SCORERS, final_answer
from grpo_course.support.errors import CourseError

ANSWER_CHECK_SECONDS = 20  # a user's scorer may be slow, as a judge model is
EXACT_CHECK_COUNT = 20  # prompts that must fit with the chat template, after which shorter ones are skipped
TEMPLATE_TOKENS_PER_MESSAGE = 5


def _iterate_rows(env: PromptsEnv) -> Iterator[tuple[str, int]]:
    """Yield the location and the seed of every row."""
    locations = {id(row): location for location, row in env.located_rows}
    for split, rows in env.rows.items():
        for seed in env.seeds(split, len(rows)):
            yield locations.get(id(env.row_for(seed)), f"seed {seed}"), seed


def check_prompt_lengths(agent: Agent, env: PromptsEnv, reply_tokens: int) -> None:
    """Raise, naming the rows, if a prompt plus `reply_tokens` exceeds the model's context length."""

    def estimate_token_count(row: tuple[str, int]) -> int:
        messages = Episode.start(env, row[1]).messages()
        text = "\n".join(message["content"] for message in messages)
        return len(agent.tokenizer.encode(text, verbose=False)) + TEMPLATE_TOKENS_PER_MESSAGE * len(messages)

    failures = {}
    accepted_count = 0
    for location, seed in sorted(_iterate_rows(env), key=estimate_token_count, reverse=True):
        try:
            agent.encode(Episode.start(env, seed).messages(), reply_tokens)
            accepted_count += 1
        except CourseError as failure:
            failures[location] = str(failure)
        if accepted_count == EXACT_CHECK_COUNT:
            break
    if failures:
        first, *others = failures
        suffix = f" Other rows that are too long: {format_locations(others)}." if others else ""
        raise CourseError(f"{first}: {failures[first]}{suffix}")


def check_reference_answers(env: PromptsEnv) -> None:
    """Warn about rows whose own answer does not get the full reward from a user's scorer.

    This is not an error, because the scorer's maximum and its reply format are unknown. `PromptsEnv` itself
    rejects such rows for a built-in scorer.
    """
    if env.reward in SCORERS.values():
        return
    rows = [row for row in _iterate_rows(env) if _get_scalar_answer(env, row[1]) is not None]
    if not rows:
        return

    def score_answer(seed: int, template: str) -> float:
        episode_env = env.fork()
        episode_env.reset(seed)
        try:
            return episode_env.grade(template.format(_get_scalar_answer(env, seed)))
        except CourseError:  # the scorer raised, so the warning lists this row
            return -math.inf

    deadline = time.monotonic() + ANSWER_CHECK_SECONDS
    template = max(
        ("{}", *MARKED_ANSWER_TEMPLATES),
        key=lambda form: max(score_answer(seed, form) for _, seed in rows[:3]),
    )
    scores = {}
    for location, seed in rows:
        scores[location] = score_answer(seed, template)
        if time.monotonic() > deadline:
            break
    best = max(scores.values())
    # On a continuous scale without a maximum of 1, as with a length penalty, a lower score is no failure.
    has_full_reward = best == 1 or len(set(scores.values())) <= 2
    failures = [location for location, score in scores.items() if score < best and has_full_reward]
    if not failures and best <= score_answer(rows[0][1], "?"):
        failures = list(scores)
    if failures:
        warnings.warn(
            f"The scorer {env.score_name} does not give the full reward to the row's own answer in "
            f"{len(failures):,} of {len(scores):,} rows checked: {format_locations(failures)}. "
            "Unless it requires another reply format, correct those answers or the scorer.",
            stacklevel=2,
        )


def _get_scalar_answer(env: PromptsEnv, seed: int) -> str | None:
    answer = env.row_for(seed).get("answer")
    return final_answer(str(answer)) if isinstance(answer, str | int | float) else None
