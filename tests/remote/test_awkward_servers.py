"""Other people's servers that drop arguments, label their episodes, or raise on an action."""

import itertools
import json
import random
import uuid

import pytest
from fastapi import FastAPI, HTTPException
from fastmcp import FastMCP
from grpo_course import (
    CourseError,
    Episode,
    Reply,
    audit,
    check_env,
    collect,
    connect,
    evaluate,
    make_env,
    repeat,
    scripted,
)
from grpo_course.core import constant_search
from grpo_course.core.loops import loops
from grpo_course.core.policies import best_constant, scripted_names
from grpo_course.remote.labels import find_labels
from grpo_course.remote.server import make_app
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import BaseModel, field_validator
from servers import eventually, has_room, running
from toy import Lamp


class Way(Action):
    way: int = 0


class Seen(Observation):
    text: str
    number: int = 0


class Maze(Environment):
    """Two turns. Way 1 pays."""

    state = State()

    def reset(self, seed=None):
        self.left = 2
        return Seen(text=f"maze {seed}")

    def step(self, action):
        self.left -= 1
        return Seen(text=f"{self.left} left", reward=float(action.way == 1), done=not self.left)


class Strict(Maze):
    def step(self, action):
        seen = super().step(action)  # it has already moved when it raises
        if action.way > 3:
            raise ValueError("there are four ways")
        return seen


def serving(kind=Maze, action=Way):
    return running(create_fastapi_app(kind, action, Seen))


def way(number):
    return json.dumps({"way": number})


def test_an_environment_that_is_let_go_or_replaced_gives_up_its_place():
    with serving() as address:
        first = connect(address)
        first.step(way(1))
        second = connect(address)
        assert second.step(way(1)).reward == 1 and first.step(way(1)).done
        del first, second
        eventually(lambda: has_room(address))


def test_a_server_that_numbers_its_episodes_can_be_replayed():
    count = itertools.count()

    class Numbered(Maze):
        def reset(self, seed=None):
            return super().reset(seed).model_copy(update={"number": next(count)})

    with serving(Numbered) as address:
        episode = Episode.start(env := connect(address), 7)
        assert not env.live and episode.prompt == '{"text": "maze 7"}' and "number" in env.note
        assert [episode.fork().step(Reply(way(n))).reward for n in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("show", "kept"),
    [
        (lambda seed, n: {"heat": seed, "info": {"name": f"ep-{n + 5}"}}, {"heat": 0, "info": {}}),
        (lambda seed, n: {"heat": seed, "key": str(uuid.uuid4())}, {"heat": 0}),
        (lambda seed, n: f"Episode {n}: heat {seed}", "Episode: heat 0"),
        (lambda seed, n: {"heat": n * 7 % 11, "room": "a"}, {"heat": 0, "room": "a"}),
        (lambda seed, n: {"heat": n}, {"heat": 0}),
    ],
)
def test_labels_are_told_from_state(show, kept):
    plays = [(n % 5, [{"observation": show(n % 5, n)}]) for n in range(10)]
    assert find_labels(plays).strip(plays[0][1][0])["observation"] == kept


def test_reset_arguments_are_sent_and_asked_for():
    class Needy(Maze):
        def reset(self, seed=None, size=None):
            if size is None:
                raise ValueError("size is needed")
            return super().reset(seed % size)

    with serving(Needy) as address:
        with pytest.raises(CourseError, match=r"size is needed.*--env-arg"):
            connect(address)
        with pytest.raises(CourseError, match="`seed` can't be"):
            connect(address, reset_args={"seed": 1})
        env = connect(address, reset_args={"size": 4, "sise": 4})
        assert "maze 3" in env.reset(7) and "sise=4 changed nothing" in env.note and "size=" not in env.note


def test_a_report_names_a_task_only_if_the_server_reads_it():
    class Tasked(Maze):
        def reset(self, seed=None, task="easy"):
            return super().reset(seed + 100 * (task == "hard"))

    for kind, name in ((Maze, "default"), (Tasked, "hard")):
        with serving(kind) as address:
            report = evaluate(connect(address, "hard"), {"one": repeat(way(1))}, 2)
        assert report["task"] == name and ("'hard' changed nothing" in report["note"]) == (kind is Maze)


def test_an_action_that_a_server_raises_on_wastes_a_turn_and_an_outage_is_an_error():
    down = []

    class Frail(Strict):
        def step(self, action):
            if down:
                raise OSError("the database is down")
            return super().step(action)

    with serving(Frail) as address:
        (played,) = collect(env := connect(address), repeat(way(9), way(1), way(1)), [3])
        assert [(t.problems, t.reward) for t in played.turns] == [(("refused",), 0), ((), 1), ((), 1)]
        down.append(True)
        with pytest.raises(CourseError, match="database is down"):
            collect(env, repeat(way(1)), [3])


def test_a_server_that_ignores_seeds_may_reject_actions_too():
    class Wild(Strict):
        def reset(self):
            return super().reset(random.random())

    with serving(Wild) as address:
        played = collect(env := connect(address), repeat(way(9), way(1)), [0, 1])
        assert env.live and [[turn.valid for turn in t.turns] for t in played] == [[False, True]] * 2


def test_an_action_that_its_own_validator_rejects_wastes_a_turn():
    class Checked(Way):
        @field_validator("way")
        @classmethod
        def known(cls, value):
            if value == 9:
                raise ValueError("no such way")
            return value

    with serving(Maze, Checked) as address:
        (played,) = collect(connect(address), repeat(way(9), way(1), way(1)), [3])
        assert [turn.valid for turn in played.turns] == [False, True, True]


def test_a_server_that_rejects_every_guess_asks_for_a_schema():
    class Shut(Maze):
        def step(self, action):
            raise ValueError("no")

    with serving(Shut) as address, pytest.raises(CourseError, match="--schema"):
        connect(address)


@pytest.mark.parametrize("failure", [ValueError("no"), HTTPException(400, "no")])
def test_a_home_made_server_may_reject_an_action(failure):
    class Order(BaseModel):
        way: int

    app = FastAPI()

    @app.post("/reset")
    def reset(seed: int):
        return {"maze": seed}

    @app.post("/step")
    def step(order: Order):
        if order.way == 9:
            raise failure
        return {"observation": "out", "reward": order.way == 1, "done": True}

    with running(app) as address:
        (played,) = collect(connect(address), repeat(way(9), way(1)), [3])
        assert [turn.valid for turn in played.turns] == [False, True] and played.score == 1


def test_optional_fields_pass_the_checker_and_wrong_answers_score_nothing():
    with serving() as address:
        env = connect(address)
        assert [str(check) for check in check_env(env) if not check.ok] == []
        assert [collect(env, repeat(way(n)), [0])[0].score for n in (0, 1)] == [0, 2]


def test_score_is_the_unclipped_return_of_a_long_episode():
    class Corridor(Maze):
        """Each step costs 1, and way 1 advances. Seed 50 has a prize that no trial episode meets."""

        def reset(self, seed=None):
            self.left, self.prize = 30, 500 * (seed == 50)
            return Seen(text=f"corridor {seed}")

        def step(self, action):
            self.left -= action.way == 1
            reward = -1 if self.left else self.prize
            return Seen(text=f"{self.left} left", reward=reward, done=not self.left)

    with serving(Corridor) as address:
        env = connect(address)
        direct, slow, invalid = (repeat(*replies) for replies in ([way(1)], [way(0), way(1)], ["junk"]))
        assert [played.score for played in collect(env, direct, [0, 50])] == [-29, 471]
        assert collect(env, invalid, [0])[0].score < collect(env, slow, [0])[0].score == -59


def test_served_gym_environment_keeps_a_negative_score():
    with running(make_app(make_env("gym:CliffWalking-v1"))) as address:
        (played,) = collect(connect(address), repeat('{"action": 1}'), [0])
        assert played.score == pytest.approx(-19_701 / 300)


def test_endless_server_gets_a_turn_limit_and_a_note():
    class Endless(Maze):
        def step(self, action):
            return Seen(text="again", reward=1)

    with serving(Endless) as address:
        (played,) = collect(env := connect(address), repeat(way(1)), [0])
        assert (played.score, played.metrics["cut short"]) == (200, 1) and "--max-turns" in env.note


def test_a_tool_servers_tools_reach_the_model():
    class Sums(MCPEnvironment):
        state = State()

        def __init__(self):
            tools = FastMCP("sums")

            @tools.tool
            def double(number: int) -> int:
                """Twice a number."""
                return 2 * number

            super().__init__(tools)

        def reset(self, seed=None, **_):
            return Observation()

        def _step_impl(self, action, **_):
            raise NotImplementedError

    with running(create_fastapi_app(Sums, CallToolAction, CallToolObservation)) as address:
        env = connect(address, max_turns=1)
        assert 'double: Twice a number. Arguments: "number" (integer)' in env.system_prompt
        assert "'number' is a required" in env.parse('{"tool_name": "double"}').error
        assert "42" in env.step('{"tool_name": "double", "arguments": {"number": 21}}').prompt
        assert all(t.turns[0].valid for t in collect(env, scripted(env, "random"), range(3)))


def test_the_search_for_a_constant_is_bounded_in_requests(monkeypatch, capsys):
    monkeypatch.setattr(constant_search, "MOST_REQUESTS", 200)
    with serving() as address:
        before = (env := connect(address)).requests
        assert best_constant(env) == [{"way": 1}] and env.requests - before <= 200
    assert "up to 200 requests" in capsys.readouterr().err


def test_an_audit_through_a_server_is_the_same_as_in_process():
    with running(make_app(Lamp())) as address:
        assert audit(connect(address), episodes=2) == audit(Lamp(), episodes=2)
        with pytest.raises(CourseError, match="takes no reset arguments"):
            connect(address, reset_args={"size": 1})
    with running(make_app(building := make_env("building"))) as address:
        assert loops(connect(address)) == loops(building)


def test_a_served_environment_has_a_constant_only_if_it_has_one_in_process():
    class Text(BaseModel):
        text: str

    class Free(Lamp):
        action_schema = Text

    class Planned(Free):
        def blind_plans(self):
            return [["yes"]]

    for env, names in ((Free(), []), (Planned(), ["constant"])):
        with running(make_app(env)) as address:
            assert scripted_names(connect(address)) == names
