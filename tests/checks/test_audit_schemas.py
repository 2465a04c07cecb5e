"""The audit finds a constant action that earns the most reward, whatever the shape of the schema."""

import random
from typing import Literal

import grpo_course as course
import pytest
from pydantic import BaseModel, Field, create_model


class Answer(BaseModel):
    team: Literal["billing", "repairs"]


class Wait(BaseModel):
    tool: Literal["wait"]


class Chain(BaseModel):
    call: "Answer | Chain | Wait"


def make_env(field, wrap, has_script=True, **other_fields):
    """`wait` earns reward 1 and score 0. The right team earns reward 0.1 and score 1."""

    class Tickets(course.Env):
        action_schema = create_model("Call", __base__=course.Action, call=field, **other_fields)

        def reset(self, seed):
            self.team = random.Random(seed).choice(["billing", "repairs"])
            return f"Ticket {seed} is for {self.team}."

        def step(self, reply):
            parsed = self.parse(reply)
            self.is_solved = self.team in str(parsed.action)
            reward = 1.0 if "wait" in str(parsed.action) else 0.1 * self.is_solved
            return course.Step.of(parsed, "", reward, True)

        def score(self):
            return float(self.is_solved)

        def scripts(self):
            note = dict.fromkeys(other_fields, "done")
            return {"heuristic": lambda env: {"call": wrap(env.team)} | note} if has_script else {}

    return Tickets()


@pytest.mark.parametrize(
    "env",
    [
        make_env(Answer | Wait, lambda team: {"team": team}),
        make_env(Answer | Wait, None, has_script=False),
        make_env(list[Answer | Wait], lambda team: [{"team": team}]),
        make_env(Chain | None, lambda team: {"call": {"team": team}}),
        make_env(Literal["billing", "wait", "repairs"], str),
        make_env(Literal["billing", "wait", "repairs"], str, note=str),
    ],
    ids=["union", "no script", "list", "recursive", "middle choice", "free text"],
)
def test_audit_flags_the_constant_exploit(env):
    assert any("wait" in finding.policy for finding in course.audit(env) if finding.flag)


def test_audit_passes_a_union_without_an_exploit():
    findings = course.audit(make_env(Answer | None, lambda team: {"team": team}))
    assert not any(finding.flag for finding in findings)


def test_audit_refuses_a_schema_with_no_valid_generated_action():
    with pytest.raises(course.CourseError, match="can't be audited"):
        course.audit(make_env((str, Field(pattern="^(billing|repairs)$")), str))
