"""Members that a client would work out for itself are the server's, where its environment overrides them."""

import json

import pytest
from grpo_course import connect, make_env
from grpo_course.envs import BUILT_IN
from grpo_course.remote.server import make_app
from servers import running
from toy import Lamp


class FewLamps(Lamp):
    def seeds(self, split, count):
        return super().seeds(split, count)[:3]

    def scaled(self, reward):
        return super().scaled(reward) ** 2


def test_a_served_environment_keeps_its_own_seeds_and_scale():
    with running(make_app(FewLamps())) as address:
        env = connect(address)
        assert env.seeds("test", 30) == FewLamps().seeds("test", 30) and env.scaled(0.5) == 0.25
        env.close()


def test_without_overrides_they_cost_no_request():
    with running(make_app(Lamp())) as address:
        env = connect(address)
        before = env.requests
        assert len(env.seeds("test", 30)) == 30 and env.scaled(0.5) == 0.5 and env.requests == before
        env.close()


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_served_subclass_reads_replies_with_its_own_parse(name):
    plain = make_env(name)

    class Backwards(type(plain)):
        def parse(self, reply):
            return super().parse(reply[::-1])

    reply = json.dumps(plain.scripts()["heuristic"](plain))
    with running(make_app(Backwards())) as address:
        env = connect(address)
        env.reset(0)
        assert env.parse(reply[::-1]).action == plain.parse(reply).action
        served = env.step(reply[::-1])
        env.close()
    expected = plain.step(reply)
    assert served.valid and (served.prompt, served.reward) == (expected.prompt, expected.reward)
