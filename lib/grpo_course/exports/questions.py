"""The first turns of a run's test, as the model met them. An export is checked by asking them again."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from grpo_course.core.agent import Agent
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Messages, Trajectory, Turn
from grpo_course.engine import constraints
from grpo_course.exports.finished import FinishedRun

CHECKED_TURNS = 12  # a report keeps what is needed to ask this many, as an export may have no environment
MIN_REPLY_TOKENS = 256  # the test's replies may all have been short


@dataclass(frozen=True)
class Question:
    messages: Messages
    schema: dict[str, Any] | None
    turn: Turn  # with the run's own reply

    def agrees(self, reply: str) -> bool:
        cut_off = "truncated" in self.turn.problems
        return reply.startswith(self.turn.reply) if cut_off else reply == self.turn.reply


def replay(env: Env, played: Sequence[Trajectory]) -> Iterator[tuple[Episode, Turn]]:
    """Each turn, with its episode as it then stood. Of a live environment, only the first can be had."""
    for trajectory in played:
        episode = Episode.start(env, trajectory.seed)
        for turn in trajectory.turns:
            yield episode, turn
            if env.live:
                return
            if episode.step(turn.said).done:
                break


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=constraints.plain))


def first_schemas(env: Env, played: Sequence[Trajectory]) -> list[Any]:
    """Return the one schema that every test turn had, or if they vary, those of the first CHECKED_TURNS."""
    schemas = (_as_json(episode.env.reply_schema()) for episode, _ in replay(env, played))
    first = list(islice(schemas, CHECKED_TURNS))
    return first[:1] if all(schema == first[0] for schema in chain(first, schemas)) else first


def first_chats(env: Env, played: Sequence[Trajectory]) -> list[Messages]:
    """For a report, where the environment keeps the chat: a stored turn has no examples or tools in it."""
    return [_as_json(episode.messages()) for episode, _ in islice(replay(env, played), CHECKED_TURNS)]


def first_questions(run: FinishedRun, agent: Agent, count: int) -> list[Question]:
    """This also leaves the agent's chat template as training had it, since offering tools amends that."""
    questions = _played_again(run, agent, count) if count > CHECKED_TURNS else _stored(run, agent, count)
    agent.encode(questions[0].messages)
    return questions


def _stored(run: FinishedRun, agent: Agent, count: int) -> list[Question]:
    places = [(day, number) for day in run.test_episodes() for number in range(len(day.turns))][:count]
    chats = run.report.get("test_messages") or [
        agent.remember(day.system, day.turns[number].prompt, day.turns[:number]) for day, number in places
    ]
    schemas = run.report.get("reply_schemas") or [None]
    return [
        Question(messages, schemas[index % len(schemas)], day.turns[number])
        for index, (messages, (day, number)) in enumerate(zip(chats, places, strict=False))
    ]


def _played_again(run: FinishedRun, agent: Agent, count: int) -> list[Question]:
    env = run.make_env()
    held = "reply_schemas" in run.report
    try:
        return [
            Question(agent.messages(episode), _as_json(episode.env.reply_schema()) if held else None, turn)
            for episode, turn in islice(replay(env, run.test_episodes()), count)
        ]
    finally:
        env.close()


def reply_room(agent: Agent, questions: Sequence[Question]) -> int:
    """Enough tokens for any of the run's replies. Those that it sampled can be shorter than these."""
    return 2 * max(len(agent.encode_reply(question.turn.reply)) for question in questions)


def get_reply_token_limit(agent: Agent, questions: Sequence[Question]) -> int:
    """Return the default limit on a reply's length for an exported model."""
    return max(MIN_REPLY_TOKENS, agent.profile.max_reply_tokens, reply_room(agent, questions))
