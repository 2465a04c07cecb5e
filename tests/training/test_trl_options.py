"""Each option of GRPOConfig changes what training does, or is refused by name."""

import dataclasses
import functools
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from copy import deepcopy

import grpo_course as course
import pytest
import torch
import toy
from grpo_course import CourseError, PromptsEnv
from grpo_course.engine.weights import copy_weights
from grpo_course.settings import trl_options
from grpo_course.training.config import check_trl_options
from toy import Lamp
from trl import GRPOConfig

ROWS = [{"prompt": f"say {number}"} for number in range(40)]
SMALL = {"steps": 3, "prompts_per_step": 2, "group_size": 4, "max_reply_tokens": 4, "learning_rate": 0.02}
REUSED = {"num_iterations": 3}


def variety(completions):
    return [len(set(text)) for text in completions]


@functools.cache
def trained(recipe, **options):
    agent = course.load_agent(course.get_profile("dry", recipe=recipe, trl=options, **SMALL))
    agent.stop |= set(range(150))  # so that replies differ in length, and some end
    log = course.train(agent, PromptsEnv(ROWS, variety))
    return torch.cat([weight.flatten() for weight in copy_weights(agent.model).values()]), log


def effect(recipe, before, change):
    """Adam hides a gradient's scale, so its norm is compared too."""
    (old, old_log), (new, new_log) = trained(recipe, **before), trained(recipe, **before | change)
    assert new.isfinite().all()
    return max((old - new).abs().max(), abs(old_log[0]["grad_norm"] - new_log[0]["grad_norm"]))


@pytest.mark.parametrize(
    ("before", "change"),
    [
        ({}, {"loss_type": "dr_grpo"}),
        ({}, {"loss_type": "grpo"}),
        ({}, {"scale_rewards": "group"}),
        ({}, {"scale_rewards": False}),
        ({}, {"mask_truncated_completions": True}),
        ({}, {"top_entropy_quantile": 0.3}),
        ({}, {"weight_decay": 0.5}),
        ({}, {"optim": "sgd"}),
        ({}, {"lr_scheduler_type": "constant"}),
        ({"lr_scheduler_type": "cosine"}, {"warmup_steps": 0}),
        ({}, REUSED),
        (REUSED, {"epsilon_high": 0.001}),
        (REUSED, {"importance_sampling_level": "sequence"}),
        (REUSED, {"loss_type": "cispo"}),
    ],
    ids=str,
)
def test_an_option_takes_effect(before, change):
    assert effect("direct", before, change) > 1e-4


@pytest.mark.parametrize("change", [{"scale_rewards": "none"}, {"top_k": 2}], ids=str)
@pytest.mark.filterwarnings("ignore:Training takes the slower")
def test_so_does_one_under_the_warm_start_recipe(change):
    assert effect("warm_start", {}, change) > 1e-4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_vllm": True}, "can't take use_vllm"),
        ({"los_type": "grpo"}, "can't take los_type"),
        ({"seed": 1}, "Use --seed"),
        ({"loss_type": "ppo"}, "loss_type can't be 'ppo'"),
        ({"num_iterations": 0}, "num_iterations can't be 0"),
        ({"top_p": 0.9}, "top_p needs recipe=warm_start"),
        ({"sapo_temperature_pos": 2.0}, "no effect unless loss_type is sapo"),
        ({"use_bias_correction_kl": True}, "no effect while beta is 0"),
        ({"optim": "fastest"}, "TRL refuses the options optim=fastest"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "requires an eval strategy"),
    ],
)
def test_any_other_is_refused_before_a_folder_is_made(options, cause, tmp_path):
    with pytest.raises(CourseError, match=cause):
        course.Run(Lamp(), course.get_profile("dry", trl=options), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_names_are_trls():
    theirs = {field.name for field in dataclasses.fields(GRPOConfig)}
    assert {*trl_options.TAKEN, *trl_options.OUR_NAMES, *trl_options.INSTEAD} <= theirs
    profile = course.get_profile("dry", trl={"num_generations": 6, "max_steps": 9})
    assert (profile.group_size, profile.steps, profile.trl) == (6, 9, {})


def test_an_option_that_cannot_act_is_pointed_out():
    assert "epsilon_high" in trl_options.idle_note({"epsilon_high": 0.28})
    assert not trl_options.idle_note({"epsilon_high": 0.28} | REUSED)


def test_a_reused_batch_resumes_exactly():
    profile = course.get_profile("dry", steps=6, checkpoint_every=3, trl={"num_iterations": 2})
    saved = []
    whole = course.train(course.load_agent(profile), Lamp(), save=lambda state: saved.append(deepcopy(state)))
    resumed = course.train(course.load_agent(profile), Lamp(), resume=saved[0])
    assert [row["grad_norm"] for row in resumed] == [row["grad_norm"] for row in whole]


def test_trackers_get_the_courses_own_figures(tmp_path):
    pytest.importorskip("trackio")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    command = [sys.executable, "-m", "grpo_course", "run", f"{toy.__file__}:Lamp", "--out", tmp_path / "run"]
    command += ["--trl", 'report_to=["tensorboard", "trackio"]', "--trl", "project=lamp"]
    offline = {"TRACKIO_DIR": str(tmp_path / "trackio"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([*command, "--rejection-sampling"], env=os.environ | offline, check=True)
    scores = pytest.approx([row["score"] for row in course.load_log(tmp_path / "run")], abs=1e-5)

    (events,) = (tmp_path / "run" / "trackers").rglob("events.*")  # and none from the control
    board = EventAccumulator(str(events)).Reload()
    assert [event.value for event in board.Scalars("train/score")] == scores
    assert [event.step for event in board.Scalars("train/validation_score")] == [2, 4]
    with closing(sqlite3.connect(tmp_path / "trackio" / "lamp.db")) as tracked:
        rows = [json.loads(row) for (row,) in tracked.execute("select metrics from metrics order by step")]
    assert [row["train/score"] for row in rows if "train/score" in row] == scores


def test_a_missing_tracker_gets_the_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "trackio", None)
    with pytest.raises(CourseError, match='Run: pip install "trackio'):
        check_trl_options(course.get_profile("dry", trl={"report_to": "trackio"}))
