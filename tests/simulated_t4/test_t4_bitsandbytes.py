"""The default recipe, and a first step that fails, in fp16 on the simulated T4."""

import copy
import json
import math
import shutil
import sys
from functools import partial

import grpo_course as course
import pytest
import torch
from toy import Lamp

ENV = Lamp()


def weights(agent):
    from grpo_course.engine.weights import copy_weights

    return copy_weights(agent.model)


def in_gradient_pass(monkeypatch, action):
    """Call `action` with each pass's batch and loss, and use the loss that it returns."""
    from grpo_course.core.grpo import GRPO

    loss = GRPO.loss
    monkeypatch.setattr(GRPO, "loss", lambda self, part: action(part, loss(self, part)))


def test_auto_passes_over_unsloth_for_the_default_recipe_and_says_why(small):
    backend = course.choose_backend(small)
    assert (small.recipe, backend.name, backend.precision) == ("direct", "half", "fp16")
    assert "Unsloth replaces the loss that the direct recipe needs" in backend.why
    assert "unsloth" not in sys.modules


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"backend": "bitsandbytes"},
        {"backend": "bitsandbytes", "shared_prefixes": False},
        {"backend": "bitsandbytes", "beta": 2.0},
        {"backend": "plain", "precision": "fp32"},
    ],
    ids=["half", "4-bit", "stock", "kl", "plain"],
)
def test_the_constrained_gradient_is_the_formulas(changes, small, capsys):
    import plain_qwen2
    from grpo_course.checks.gradient import compare_gradient

    agent = course.load_agent(small.but(temperature=1.1, **changes))
    env = course.make_env("building")
    assert agent.constraint(course.Episode.start(env, 0).env)
    forward = partial(plain_qwen2.logits, agent.model) if agent.backend.is_four_bit else None
    found = compare_gradient(agent, env, forward)
    assert "overflowed" not in capsys.readouterr().err
    print(found)
    assert found.error < 0.03 and found.step > 1


@pytest.mark.parametrize("backend", ["half", "bitsandbytes"])
def test_the_default_recipe_learns_and_exports(backend, small, tmp_path, capsys):
    from grpo_course.cli import main

    rate = course.get_profile("cpu").learning_rate
    run = course.Run(
        ENV,
        small.but(steps=40, group_size=8, test_episodes=20, learning_rate=rate, backend=backend),
        tmp_path / "run",
    )
    report = run.evaluate()
    assert report["run"]["backends"]["grpo"]["name"] == backend
    assert report["policies"]["trained"]["score"] == 1 > report["policies"]["base"]["score"]
    capsys.readouterr()
    assert main(["export", str(run.path), "--out", str(tmp_path / "out"), "--json"]) == 0
    exported = json.loads(capsys.readouterr().out)
    assert exported["same"] == exported["checked"] > 0


def test_doctor_reports_on_the_default_recipe(small, capsys):
    from grpo_course.cli import main

    status = main(["doctor", "--train", "--model", small.model, "--set=prompts_per_step=2"])
    report = capsys.readouterr().out
    print(report)
    assert status == 0
    for words in ("Tesla T4", "capability 7.5", "direct, with constrained", "fp16", "all finite", "formula"):
        assert words in report


def test_a_resumed_first_step_that_runs_out_of_memory_goes_on_in_smaller_passes(small, monkeypatch, capsys):
    profile, saved = small.but(beta=0.5), []
    whole = course.train(
        course.load_agent(profile), ENV, save=lambda state: saved.append(copy.deepcopy(state))
    )

    def cramped(part, loss):
        if len(part.replies) > 2:  # the lamp has two states, so two passes hold 4 replies each
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss

    in_gradient_pass(monkeypatch, cramped)
    log = course.train(course.load_agent(profile), ENV, resume=saved[0])
    assert capsys.readouterr().err.count("Trying once more with prompts_per_pass=1") == 1
    for key in ("kl", "grad_norm"):  # the reference is still the run's start, not the checkpoint
        assert [row[key] for row in log] == pytest.approx([row[key] for row in whole], rel=0.05, abs=1e-6)


def test_running_out_of_memory_twice_names_one_setting(small, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    in_gradient_pass(monkeypatch, full)
    with pytest.raises(course.CourseError, match=r"first step\. Lower group_size\.$"):
        course.train(course.load_agent(small), ENV)


def test_a_first_step_that_cannot_compile_goes_on_without(small, monkeypatch, capsys):
    def no_compiler(*_):
        raise RuntimeError("ptxas fatal: unsupported target")

    with torch.compiler.set_stance("default"), monkeypatch.context() as patch:
        patch.delenv("TORCHDYNAMO_DISABLE")
        patch.setattr(torch._dynamo.config, "disable", False)
        same = torch.compile(lambda loss: loss * 1, backend=no_compiler)
        in_gradient_pass(patch, lambda _, loss: same(loss))
        log = course.train(course.load_agent(small), ENV)
    said = capsys.readouterr().err
    assert said.count("with torch.compile off") == 1 and "BackendCompilerFailed" in said
    assert len(log) == small.steps and log[0]["grad_norm"] > 0


def test_logits_that_overflow_fp16_name_a_back_end_that_works(small, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(small.model, tmp_path / "loud")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"] *= 1e5
    tensors["model.layers.0.mlp.down_proj.weight"] *= 1e5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    loud = small.but(model=str(folder), steps=1)
    with pytest.raises(course.CourseError, match=r"overflows fp16.*backend=plain"):
        course.train(course.load_agent(loud), ENV)
    with pytest.raises(course.CourseError, match=r"overflows fp16.*backend=plain"):
        course.Run(ENV, loud, tmp_path / "run").train()
    assert course.Run(ENV, loud.but(backend="plain"), tmp_path / "run").train().is_dir()


def test_an_update_that_the_loss_scaler_skips_is_announced(small, monkeypatch, capsys):
    in_gradient_pass(monkeypatch, lambda _, loss: loss * 100)
    agent = course.load_agent(small.but(steps=12))
    log = course.train(agent, ENV)
    is_finite = [math.isfinite(row["grad_norm"]) for row in log]
    assert not is_finite[0] and any(
        is_finite
    )  # the gradient grows at this learning rate, and can overflow again
    assert capsys.readouterr().err.count("its update was skipped") == 1
    assert all(weight.isfinite().all() for weight in weights(agent).values())


def test_a_run_in_which_every_gradient_overflows_is_an_error(small, monkeypatch):
    in_gradient_pass(monkeypatch, lambda _, loss: loss * 1e20)
    with pytest.raises(course.CourseError, match=r"nothing was trained.*backend=plain"):
        course.train(course.load_agent(small), ENV)


def test_a_dataset_run_measures_its_completion_limit_once(small, tmp_path, monkeypatch):
    """The random model rarely stops, so its completions reach the maximum."""
    from grpo_course.runs import completion_limit

    monkeypatch.setattr(completion_limit, "MAX_LIMIT", 70)
    env = course.PromptsEnv([{"prompt": f"What is {n} + 3?", "answer": n + 3} for n in range(100)], "number")
    assert course.Run(env, small, tmp_path / "run").profile.max_reply_tokens == 70
    monkeypatch.setattr(completion_limit, "measure_completion_limit", None)
    assert course.Run(env, small, tmp_path / "run").profile.max_reply_tokens == 70
    assert course.Run(env, small.but(max_reply_tokens=9), tmp_path / "named").profile.max_reply_tokens == 9
