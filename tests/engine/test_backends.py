"""Every back end must run the same algorithm, in a precision that the hardware has."""

import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from grpo_course import CourseError, Reward, choose_backend, get_profile, load_agent, make_env, train
from grpo_course.checks import preflight
from grpo_course.cli import main
from grpo_course.core.demonstrations import demonstrate, to_examples
from grpo_course.core.imitation import warm_start
from grpo_course.engine import backends, bridge
from grpo_course.engine.engines import StockEngine
from grpo_course.engine.weights import copy_weights, trainable
from grpo_course.models import agents
from grpo_course.models.tiny import tiny_model, tiny_tokenizer
from grpo_course.support.files import stamp, write_json
from grpo_course.training import config as config_module, pooled
from toy import Lamp

ENV = Lamp()
PROFILE = get_profile("dry").but(max_reply_tokens=14, steps=3, warm_steps=30, group_size=4)


def warmed(profile):
    agent = load_agent(profile)
    warm_start(agent, to_examples(ENV, demonstrate(ENV, "random", 0), 0))
    return agent


@pytest.fixture
def gpu(monkeypatch):
    """Only the questions that `choose_backend` asks are answered. `packages` holds what can be imported."""
    packages, capability = {"unsloth", "bitsandbytes"}, [7, 5]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=15.6e9))
    monkeypatch.setattr(backends, "count_parameters", lambda name: 7e9 if "7B" in name else 3e9)
    monkeypatch.setattr(backends, "_import", lambda name: None if name in packages else f"no {name}")
    return packages, capability


def test_auto_takes_the_best_back_end_there_is_and_says_why(gpu):
    (packages, capability), t4 = gpu, get_profile("t4", recipe="warm_start")
    assert "the direct recipe" in choose_backend(get_profile("t4")).why
    assert str(choose_backend(t4)).startswith("unsloth (4-bit weights, fp16)")
    assert (
        choose_backend(t4.but(full_finetuning=True)).name
        == choose_backend(t4.but(device="cpu")).name
        == "plain"
    )
    packages.remove("unsloth")
    capability[:] = 8, 0
    assert (
        str(choose_backend(t4)) == "half (fp16): no unsloth, and 16-bit weights take 6.0 GB of the GPU's 16"
    )
    large = t4.but(model="Qwen/Qwen2.5-7B-Instruct")
    assert str(choose_backend(large)).startswith(
        "bitsandbytes (4-bit weights, fp16): 16-bit weights take 14.0"
    )
    packages.clear()
    assert str(choose_backend(large)) == "half (fp16): no unsloth, and no bitsandbytes"


def test_bf16_is_opt_in_and_needs_compute_capability_8(gpu):
    profile = get_profile("t4", precision="bf16")
    with pytest.raises(CourseError, match="compute capability 8"):
        choose_backend(profile)
    gpu[1][:] = 8, 0
    assert choose_backend(profile).precision == "bf16"


@pytest.mark.parametrize(
    ("four_bit", "expected"), [(False, "half"), (True, "bitsandbytes"), (None, "bitsandbytes")]
)
def test_an_adapter_keeps_the_weights_that_it_was_trained_on(four_bit, expected, gpu, tmp_path):
    """Released adapters have no `four_bit`, and on a GPU they were trained in 4 bits."""
    played = {"recipe": "direct", "decoding": "constrained"} | (
        {} if four_bit is None else {"four_bit": four_bit}
    )
    write_json(tmp_path / "play.json", stamp("play") | played)
    assert choose_backend(*agents._as_played(get_profile("t4"), tmp_path)).name == expected


def test_parameters_are_counted_without_weights(tmp_path):
    model = tiny_model(tiny_tokenizer(), tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    assert backends.count_parameters(str(tmp_path)) == model.num_parameters()
    with pytest.raises(CourseError, match="Can't load the model"):
        backends.count_parameters(str(tmp_path / "missing"))


def test_sampling_options_of_a_model_are_not_inherited(tmp_path):
    model = tiny_model(tokenizer := tiny_tokenizer())
    model.generation_config.update(
        do_sample=True, min_p=0.5, typical_p=0.2, suppress_tokens=list(range(3, 700))
    )
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    samples = []
    for source in ("tiny-random", str(tmp_path)):
        agent = load_agent(PROFILE.but(model=source, shared_prefixes=False))
        samples.append(agent.engine.generate([[5, 6]] * 32, 2, 1.0, agent.stop))
    assert samples[0] == samples[1]


@pytest.mark.parametrize("name", ["unsloth", "bitsandbytes"])
def test_a_back_end_asked_for_by_name_never_falls_back(name, gpu):
    gpu[0].remove(name)
    with pytest.raises(CourseError, match=f"{name} back end can't be used: no {name}"):
        choose_backend(get_profile("t4").but(backend=name))


def test_unsloth_is_refused_when_it_is_too_late_or_broken(tmp_path, monkeypatch):
    (tmp_path / "unsloth.py").write_text("raise NotImplementedError('unknown hardware')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CourseError, match="before transformers"):
        choose_backend(PROFILE.but(backend="unsloth"))
    monkeypatch.delitem(sys.modules, "transformers")
    with pytest.raises(CourseError, match="unknown hardware"):
        choose_backend(PROFILE.but(backend="unsloth"))


def test_no_other_back_end_runs_on_a_gpu_that_unsloth_has_patched(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "unsloth", ModuleType("unsloth"))
    with pytest.raises(CourseError, match="needs a new one"):
        choose_backend(get_profile("t4").but(backend="plain"))


@pytest.mark.parametrize("shared_prefixes", [True, False])
def test_on_a_t4_nothing_is_bf16_and_trainable_weights_are_fp32(shared_prefixes, gpu, monkeypatch):
    """What is chosen for capability 7.5 then runs on the CPU, with real 4-bit weights and fp16 arithmetic."""
    chosen = choose_backend(get_profile("t4").but(backend="bitsandbytes"))
    monkeypatch.undo()
    monkeypatch.setattr(agents, "choose_backend", lambda *_: chosen)
    monkeypatch.setattr(config_module, "choose_initial_backend", lambda _: chosen)
    agent, seen = warmed(PROFILE.but(shared_prefixes=shared_prefixes)), set()
    before = copy_weights(agent.model)
    for module in agent.model.modules():
        module.register_forward_hook(lambda _, __, output: seen.add(getattr(output, "dtype", None)))
    config = config_module.grpo_config(agent.profile, "unused")
    trainer = pooled.PooledSteps(agent, ENV, Reward(), config).trainer
    assert config.fp16 and not config.bf16 and trainer.fast == shared_prefixes
    assert all(torch.equal(weight, before[name]) for name, weight in trainable(agent.model).items())
    bridge.drop_reference(agent)

    assert max(row["grad_norm"] for row in train(agent, ENV)) > 0
    assert torch.float16 in seen and torch.bfloat16 not in seen | {p.dtype for p in agent.model.parameters()}
    assert {weight.dtype for weight in trainable(agent.model).values()} == {torch.float32}


def test_real_4_bit_lora_trains_all_seven_projections_and_matches_the_stock_path():
    agent = warmed(PROFILE.but(backend="bitsandbytes"))
    layers = {name.split(".")[-1]: m for name, m in agent.model.named_modules() if hasattr(m, "lora_A")}
    assert len(layers) == 7 and {m.base_layer.weight.dtype for m in layers.values()} == {torch.uint8}
    prompts, weights = [[5, 6, 7], [5, 6, 8, 9]], list(trainable(agent.model).values())
    replies = agent.engine.generate(prompts, 6, 1.0, agent.stop, for_gradient=True)
    tree, stock = (
        torch.autograd.grad(engine.logprobs(prompts, replies)[0].sum(), weights)
        for engine in (agent.engine, StockEngine(agent.model))
    )
    torch.testing.assert_close(tree, stock, atol=1e-4, rtol=1e-3)
    before, log = copy_weights(agent.model), train(agent, ENV)
    assert log[0]["kl"] < 1e-6 < log[-1]["kl"]
    assert not any(torch.equal(weight, before[name]) for name, weight in trainable(agent.model).items())


def test_the_reference_that_we_give_unsloth_equals_trls_own(monkeypatch):
    profile = PROFILE.but(shared_prefixes=False, steps=4)
    stock = train(warmed(profile), ENV)
    monkeypatch.setattr(bridge, "trl_keeps_reference", lambda _: False)
    ours = train(warmed(profile), ENV)
    assert stock[-1]["kl"] > 1e-5
    for key in ("kl", "grad_norm"):
        assert [row[key] for row in ours] == pytest.approx([row[key] for row in stock], abs=1e-6)


@pytest.mark.filterwarnings("ignore:.*stock path")
def test_full_fine_tuning_moves_every_weight_and_keeps_the_warm_start_as_reference(tmp_path):
    agent = warmed(PROFILE.but(full_finetuning=True, warm_learning_rate=3e-3))
    before, log = copy_weights(agent.model), train(agent, ENV)
    assert log[0]["kl"] < 1e-6 < log[-1]["kl"]
    agent.save(tmp_path / "model")
    after = dict(load_agent(agent.profile, tmp_path / "model").model.named_parameters())
    assert not any(torch.equal(weight, before[name]) for name, weight in after.items())
    assert all(torch.equal(weight, after[name]) for name, weight in agent.model.named_parameters())


def test_the_check_before_step_one_says_what_to_change(monkeypatch):
    env, agent = make_env("building"), load_agent(get_profile("dry"))
    played = demonstrate(env, "teacher", 0.5, episodes=2)
    preflight.preflight(agent, env, played)
    with pytest.raises(CourseError, match="Raise max_reply_tokens"):
        preflight.preflight(load_agent(PROFILE), env, played)
    monkeypatch.setattr(preflight, "get_free_bytes", lambda _: 10**5)
    with pytest.raises(CourseError, match="Lower prompts_per_pass"):
        preflight.preflight(agent, env, played)
    agent.model.config.max_position_embeddings = 100
    with pytest.raises(CourseError, match="don't fit the 100"):
        preflight.preflight(agent, env, played)


def test_environment_variables_change_settings(monkeypatch):
    for name, text in {
        "LEARNING_RATE": "3e-5",
        "STEPS": "9",
        "MODEL": "Some/Model",
        "SHARED_PREFIXES": "False",
    }.items():
        monkeypatch.setenv(f"GRPO_COURSE_{name}", text)
    profile = get_profile("t4")
    assert (profile.learning_rate, profile.steps, profile.minutes) == (3e-5, 9, 0)
    assert (profile.model, profile.shared_prefixes) == ("Some/Model", False)
    monkeypatch.setenv("GRPO_COURSE_LEARNIG_RATE", "1")
    with pytest.raises(CourseError, match=r"environment variables.*learnig_rate"):
        get_profile("t4")


def test_doctor_takes_real_steps(capsys):
    main(["doctor", "--train", "--backend=bitsandbytes", "--rank=4", "--json"])
    checks = {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}
    assert checks["back end"]["detail"].startswith("bitsandbytes") and checks["precision"]["detail"] == "fp32"
    assert checks["learning"]["ok"] and {"step", "peak memory"} < checks.keys()


@pytest.mark.unsloth
def test_the_real_unsloth_trains_evaluates_and_exports(tmp_path):
    """In processes of their own, since Unsloth patches whichever imports it."""

    def command(*arguments):
        line = [sys.executable, "-m", "grpo_course", *arguments, "--json"]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)

    lamp = f"{Path(__file__).parent.with_name('toy.py')}:Lamp"
    report = command("run", lamp, "--backend=unsloth", "--set=teacher=random", "--steps=40", "--out=run")
    assert report["run"]["backends"]["grpo"]["name"] == "unsloth"
    assert report["policies"]["trained"]["score"] == 1
    first = dict(
        zip(*(line.split(",") for line in (tmp_path / "run/log.csv").read_text().split()[:2]), strict=True)
    )
    assert float(first["kl"]) < 1e-6  # against the base model it would be large
    for options in (["--out=adapter"], ["--out=merged", "--merged"]):
        exported = command("export", "run", *options)
        assert exported["same"] == exported["checked"] > 0
