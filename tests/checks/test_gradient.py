"""The doctor's gradient check must pass a right gradient and fail a wrong one."""

import json

import pytest
import torch
from grpo_course import get_profile, load_agent
from grpo_course.checks.gradient import compare_gradient
from grpo_course.cli import main
from grpo_course.core.grpo import GRPO
from grpo_course.engine import gpu_faults
from grpo_course.engine.bridge import BatchTrainer
from grpo_course.engine.engines import TreeEngine
from toy import Lamp

PROFILE = get_profile("dry", beta=0.5, prompts_per_pass=2, learning_rate=5e-3)


def doctor(capsys):
    status = main(["doctor", "--train", "--profile=dry", "--set=prompts_per_step=2", "--json"])
    return status, {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}


def test_the_default_recipes_gradient_is_the_formulas():
    found = compare_gradient(load_agent(PROFILE), Lamp())
    assert found.error < 1e-3 and found.step > 1


def test_a_loss_that_lacks_its_kl_term_is_noticed(monkeypatch):
    loss = BatchTrainer.policy_loss

    def without_kl(self, part, logps, *more):
        part.reference_logps = logps.detach()
        return loss(self, part, logps, *more)

    monkeypatch.setattr(BatchTrainer, "policy_loss", without_kl)
    found = compare_gradient(load_agent(PROFILE), Lamp())
    assert found.error > found.tolerance


def test_the_doctor_fails_a_gradient_of_the_wrong_size(monkeypatch, capsys):
    loss = GRPO.loss
    monkeypatch.setattr(GRPO, "loss", lambda self, part: 2 * loss(self, part))
    status, checks = doctor(capsys)
    assert status == 1 and checks["learning"]["ok"] and checks["recipe"]["detail"].startswith("direct")
    assert not checks["gradient"]["ok"] and "1.0e+00" in checks["gradient"]["detail"]


def test_the_doctor_still_reports_when_the_logits_are_not_finite(monkeypatch, capsys):
    monkeypatch.setattr(TreeEngine, "next_logits", lambda *_: torch.tensor([[0.0, torch.nan]]))
    status, checks = doctor(capsys)
    assert status == 1 and "not finite" in checks["training"]["detail"]
    assert checks["system"]["ok"] and checks["back end"]["ok"]


def test_a_compilers_error_is_told_from_any_other():
    def refuse(*_):
        raise RuntimeError("no compiler")

    with pytest.raises(RuntimeError) as compiled:
        torch.compile(lambda x: x + 1, backend=refuse)(torch.ones(1))
    with pytest.raises(RuntimeError) as plain:
        refuse()
    assert gpu_faults.is_compile_failure(compiled.value) and not gpu_faults.is_compile_failure(plain.value)
