"""Unsloth's rewritten trainer, in 4 bits and fp16 with the loss scaler, on the simulated T4."""

import json
import logging
import math
import os
import shutil
import subprocess
import sys
from functools import partial

import grpo_course as course
import pytest
import torch
from toy import Lamp

ENV = Lamp()


@pytest.fixture(scope="module")
def profile(small):
    profile = small.but(teacher="random", warm_steps=30, warm_learning_rate=1e-2, max_reply_tokens=14)
    assert str(course.choose_backend(profile)).startswith("unsloth (4-bit weights, fp16)")
    return profile


@pytest.fixture(scope="module")
def warm(profile, tmp_path_factory):
    """A run's folder with only its warm start done."""
    run = course.Run(ENV, profile, tmp_path_factory.mktemp("runs") / "warm")
    run.warm_start()
    return run.path


@pytest.fixture
def agent(profile, warm):
    return course.load_agent(profile, warm / "warm_start")


@pytest.fixture(scope="module")
def finished(profile, warm):
    run = course.Run(ENV, profile, shutil.copytree(warm, warm.with_name("finished")))
    run.evaluate()
    return run.path


def test_before_it_loads_a_model_unsloth_leaves_a_plain_cpu_model_right(profile, build_model):
    """Lesson 05 imports Unsloth, and may then be told to load the recorded run on the CPU."""
    code = """import sys, grpo_course as course
agent = course.load_agent(course.get_profile("cpu", model=sys.argv[1], precision="fp32"))
print(agent.engine.logprobs([[5, 6, 7]], [[8, 9, 10]])[0].tolist())"""
    plain = os.environ | {"PYTHONPATH": os.environ["PYTHONPATH"].partition(":")[2]}
    expected = json.loads(subprocess.check_output([sys.executable, "-c", code, build_model()], env=plain))
    agent = course.load_agent(course.get_profile("cpu", model=build_model(), precision="fp32"))
    found = agent.engine.logprobs([[5, 6, 7]], [[8, 9, 10]])[0]
    torch.testing.assert_close(found, torch.tensor(expected))


def test_the_trainer_is_unsloths_rewrite_and_compiles_no_flex_attention(profile):
    from grpo_course.engine.bridge import PromptTrainer
    from unsloth.utils.prefix_grouper import prefix_grouper_enabled

    assert "UnslothGRPOTrainer" in [kind.__name__ for kind in PromptTrainer.__mro__]
    assert not prefix_grouper_enabled()


def test_the_gradient_is_the_formulas(agent):
    import plain_qwen2
    from grpo_course.checks.gradient import compare_gradient

    agent.profile = agent.profile.but(beta=2.0, learning_rate=5e-3, temperature=1.1)  # so that each matters
    found = compare_gradient(agent, ENV, partial(plain_qwen2.logits, agent.model))
    print(found)
    assert found.error < 0.01 and found.step > 1


@pytest.mark.parametrize("cap", [None, "clamp"])
def test_tokens_far_from_the_reference_keep_their_kl_gradient_unless_capped(agent, monkeypatch, cap):
    from grpo_course.checks.gradient import compare_gradient

    if cap:
        monkeypatch.setenv("UNSLOTH_GRPO_KL_CAP", cap)
    agent.profile = agent.profile.but(beta=2.0, learning_rate=1e-2)
    found = compare_gradient(agent, ENV)
    print(found)
    assert found.error > 0.1 if cap else found.error < 0.02


def test_unsloths_own_triton_kernels_agree_with_their_stand_ins(agent):
    """On a few tokens only, as Triton's interpreter takes one at a time."""
    import t4_kernels
    from grpo_course.engine.weights import trainable

    def gradient():
        agent.model.for_training()
        agent.model.zero_grad()
        agent.engine.logprobs([[5, 6, 7]], [[8, 9, 10]])[0].sum().backward()
        return torch.cat([weight.grad.flatten() for weight in trainable(agent.model).values()])

    with t4_kernels.interpreted():
        theirs = gradient()
    assert (gradient() - theirs).norm() < 0.01 * theirs.norm()


def test_the_kl_reference_is_the_warm_start_and_not_the_base_model(agent, finished):
    prompt, reply = agent.encode(course.Episode.start(ENV, 0).messages()), agent.encode_reply('{"door": 1}')
    warmed = agent.engine.logprobs([prompt], [reply])[0].mean()
    base = course.load_agent(agent.profile).engine.logprobs([prompt], [reply])[0].mean()
    assert warmed - base > 1
    log = course.load_log(finished)
    assert log[0]["kl"] < 1e-6 < log[-1]["kl"] < 0.5


def test_training_is_quiet_and_logs_no_entropy_that_was_not_measured(agent, capsys):
    heard, logger = [], logging.getLogger("transformers")
    handler = logging.Handler()
    handler.emit = lambda record: heard.append(record.getMessage())
    logger.addHandler(handler)
    try:
        agent.profile = agent.profile.but(steps=1)
        (row,) = course.train(agent, ENV)
        logger.warning("the handler works")
    finally:
        logger.removeHandler(handler)
    said = "".join([*heard, *capsys.readouterr()])
    assert "the handler works" in said and "max_length" not in said and "beta = 0" not in said
    assert math.isnan(row["entropy"]) and row["grad_norm"] > 0


def test_unsloth_changes_none_of_the_options_asked_for(profile):
    config = course.grpo_config(profile, "unused", loss_type="dr_grpo", scale_rewards="group")
    assert (config.beta, config.scale_rewards, config.mask_truncated_completions) == (0.2, "group", False)
    assert config.fp16 and not config.bf16


def test_an_interrupt_in_the_reference_pass_leaves_the_model_whole(agent):
    from grpo_course.engine.weights import copy_weights

    episodes = [course.Episode.start(ENV, seed) for seed in range(4)]
    latest = {}

    def interrupt(*_):
        if latest and os.environ.get("UNSLOTH_RETURN_HIDDEN_STATES") == "1" and not torch.is_grad_enabled():
            raise KeyboardInterrupt

    def on_step(row):
        if row["step"] == 2:
            latest.update(copy_weights(agent.model))

    hook = agent.model.get_input_embeddings().register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        course.train(agent, ENV, on_step=on_step)
    hook.remove()
    torch.testing.assert_close(copy_weights(agent.model), latest, rtol=0, atol=0)
    assert all(episode.step(reply).valid for episode, reply in zip(episodes, agent(episodes), strict=True))


def test_an_interrupted_run_resumes_to_the_same_weights(profile, warm, finished, tmp_path, capsys):
    from safetensors.torch import load_file

    class Interrupted(Lamp):
        def step(self, reply):
            if (folder / "log.csv").exists() and len(course.load_log(folder)) == 3:
                raise KeyboardInterrupt
            return super().step(reply)

        depends_on = ENV.depends_on

    folder = shutil.copytree(warm, tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        course.Run(Interrupted(), profile, folder).train()
    course.Run(ENV, profile, folder).train()
    assert "Resuming grpo after step 2" in "".join(capsys.readouterr())
    resumed, whole = (load_file(run / "trained/adapter_model.safetensors") for run in (folder, finished))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_merged_export_gives_the_same_replies(finished, tmp_path):
    command = [sys.executable, "-m", "grpo_course", "export", finished, "--merged", "--out", tmp_path / "out"]
    exported = json.loads(subprocess.check_output([*command, "--json"]))
    assert exported["same"] == exported["checked"] > 0


def test_lesson_05s_fallback_trains_after_unsloth_is_imported(profile, warm):
    fallback = course.get_profile("cpu", recipe="warm_start", device="cuda")
    agent = course.load_agent(
        fallback.but(model=profile.model, steps=1, max_reply_tokens=14), warm / "warm_start"
    )
    assert agent.backend.name == "unsloth" and "no back end was named" in agent.backend.why
    assert course.train(agent, ENV)[0]["grad_norm"] > 0
    with pytest.raises(course.CourseError, match=r"direct recipe.*restart the kernel"):
        course.choose_backend(course.get_profile())


def test_doctor_checks_unsloths_gradient(profile):
    from grpo_course.checks.doctor import check_training

    checks = check_training(profile.but(teacher="teacher", max_reply_tokens=0, warm_prompts=2))
    print(*checks, sep="\n")
    assert all(check.ok for check in checks) and checks[-1].name == "gradient"
    assert float(checks[-1].detail.split()[5]) < 0.01  # one padding token inside a reply makes it 0.1
