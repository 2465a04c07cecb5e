"""What release 741ac67 stored opens whole, resumes as it began and plays as it did.

tools/snapshot_release.py made tests/released from that release. Mend the library, never the stored runs.
"""

import hashlib
import json
import runpy
import shlex
import shutil
import zipfile
from dataclasses import asdict
from pathlib import Path

import grpo_course as course
import pytest
import torch
from grpo_course.cli import main
from grpo_course.reward_models.learned import RewardModel
from grpo_course.settings.profiles import TINY
from safetensors.torch import load_file

ROOT = Path(__file__).parents[1]
RELEASED, RECORDED = ROOT / "tests/released", ROOT / "assets/runs"
SNAPSHOT = json.loads((RELEASED / "surface.json").read_text(encoding="utf-8"))
# Each interrupted run, and where the released code's unbroken run of the same command left its adapters.
ENDS = {
    "in_warm_start": "runs/finished",
    "in_grpo": "runs/finished",
    "lamp": "ends/lamp",
    "prompts": "ends/prompts",
}
# How far the warm start's weights, whose norm is about 10, may be from the released ones. Other CPU kernels
# moved them by 0.00005, and a learning rate that is 10% off moves them by 0.04 or more.
WARM_TOLERANCE = {"in_warm_start": 0.005, "in_grpo": 0, "lamp": 0.005, "prompts": 0}
# The same for GRPO, as a share of how far it moved them. Rounding alone gives 0.0002, but where the model is
# unsure it may tip a sampled token, which gives 0.2 to 0.4. Another temperature or group size gives about 1.
# The lamp's model is sure, so its bound is tight enough to show a change of beta.
GRPO_TOLERANCE = {"in_grpo": 0.5, "prompts": 0.5, "lamp": 0.01}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Work in a copy of the folder in which a user made the runs."""
    shutil.copytree(RELEASED / "user", tmp_path, dirs_exist_ok=True)
    with zipfile.ZipFile(RELEASED / "runs.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return Path("runs")


def record(folder):
    return json.loads((folder / "run.json").read_text(encoding="utf-8"))


def lines(file):
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def replies(file):
    return [[turn["reply"] for turn in episode["turns"]] for episode in lines(file)]


def holds(new, old):
    """Whether `new` has all that `old` has. It may have more keys, at any depth."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and holds(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list | tuple) and len(new) == len(old) and all(map(holds, new, old))
    return new == old


def unstamped(data):
    return {key: value for key, value in data.items() if key not in ("format", "version")}


def settings(profile, names):
    return {name: getattr(profile, name) for name in names}


def environment(name):
    if name == "prompts":
        return course.PromptsEnv.from_file("prompts.jsonl", runpy.run_path("score.py")["share"])
    return course.make_env("lamp.py:Lamp" if name == "lamp" else "building")


def repeat_command(folder):
    command = shlex.split(record(folder)["command"])
    assert command[-4:] == ["--profile", "dry", "--out", folder.as_posix()]
    assert main(command[1:]) == 0


def weights(folder):
    tensors = load_file(Path(folder, "adapter_model.safetensors"))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def assert_files_open_whole(folder):
    for file in [*folder.glob("trajectories.jsonl"), *folder.glob("episodes/*.jsonl")]:
        loaded = list(map(asdict, course.load_trajectories(file)))
        assert holds(loaded, list(map(unstamped, lines(file)))), file
    for file in folder.glob("*log.csv"):
        names, *rows = file.read_text(encoding="utf-8").splitlines()
        log = course.load_log(file) if rows else []  # a warm start of no steps leaves an empty file
        assert len(log) == len(rows) and all(set(names.split(",")) <= set(row) for row in log), file
    for file in folder.glob("report.json"):
        report = course.load_report(folder)
        assert holds(report, unstamped(json.loads(file.read_text(encoding="utf-8"))))
        distinct = [name for name, policy in report["policies"].items() if "same_as" not in policy]
        assert list(course.report_table(report).index) == distinct and course.verdict_text(report)


# `collected` stopped before its first checkpoint, when other settings are adopted rather than refused.
@pytest.mark.parametrize("name", ["finished", "collected", *ENDS])
def test_a_stored_run_opens_whole(name, stored):
    began = record(stored / name)["profile"]
    assert_files_open_whole(stored / name)
    run = course.Run(environment(name), course.get_profile("dry"), stored / name)
    assert settings(run.profile, began) == began


@pytest.mark.parametrize("way", ["command", "library"])
@pytest.mark.parametrize("name", ENDS)
def test_an_unfinished_run_ends_as_it_would_have(name, way, stored):
    folder, began = stored / name, record(stored / name)
    logged = course.load_log(folder) if (folder / "log.csv").exists() else []
    if way == "command":
        if name == "in_warm_start":  # `in_grpo` plays the same test episodes, which are slow
            shutil.copytree(stored / "finished/episodes", folder / "episodes")
        repeat_command(folder)
        assert course.load_report(folder)["subject"] == "trained"
    else:
        course.Run(environment(name), course.get_profile("dry"), folder).train()

    assert holds(record(folder), {key: began[key] for key in ("env", "task", "seed", "profile")})
    # Starting again would reach the same weights, but not in the same number of seconds.
    assert [row["seconds"] for row in course.load_log(folder)[: len(logged)]] == [
        r["seconds"] for r in logged
    ]
    start, end = weights(f"{ENDS[name]}/warm_start"), weights(f"{ENDS[name]}/trained")
    assert (weights(folder / "warm_start") - start).norm() <= WARM_TOLERANCE[name]
    if name in GRPO_TOLERANCE:
        assert (weights(folder / "trained") - end).norm() <= GRPO_TOLERANCE[name] * (end - start).norm()
    else:
        # Every reply ties in the building's first two steps, so Adam follows rounding errors, and no two
        # CPUs end alike. What the model samples before it has moved can still be compared.
        log, unbroken = course.load_log(folder), course.load_log(ENDS[name])
        assert len(log) == len(unbroken)
        assert log[0]["entropy"] == pytest.approx(unbroken[0]["entropy"], rel=0.1)
        assert log[0]["valid"] == pytest.approx(unbroken[0]["valid"], abs=0.15)


def test_a_missing_setting_has_the_value_that_it_had_in_version_1(stored):
    folder = stored / "in_grpo"
    (folder / "run.json").write_text(json.dumps(record(folder) | {"profile": {}}))
    run = course.Run(course.make_env("building"), course.get_profile("cpu"), folder)
    assert settings(run.profile, SNAPSHOT["settings"]) == SNAPSHOT["settings"]


def test_a_finished_run_is_not_trained_again_and_evaluates_as_it_did(stored):
    folder = stored / "finished"
    began, report, end = record(folder), course.load_report(folder), weights(folder / "trained")
    played = folder / "episodes/trained.jsonl"
    said = replies(played)
    played.unlink()  # so that the adapter has to play
    repeat_command(folder)
    assert replies(played) == said and torch.equal(weights(folder / "trained"), end)
    assert holds(record(folder)["profile"], began["profile"])
    for name, old in report["policies"].items():
        assert course.load_report(folder)["policies"][name]["scores"] == pytest.approx(old["scores"])


def assert_plays_as_recorded(agent, file, turns):
    recorded = lines(file)[0]
    episode = course.Episode.start(course.make_env("building"), recorded["seed"])
    assert episode.env.system_prompt == recorded["system"]
    for turn in recorded["turns"][:turns]:
        (reply,) = agent([episode])
        assert (episode.prompt, reply.text) == (turn["prompt"], turn["reply"])
        episode.step(reply)


def assert_evaluates_as_recorded(folder, turns, capsys, monkeypatch):
    """`eval` prints no replies, so they are heard on their way to the environment, for so many turns."""
    recorded, said, step = lines(folder / "episodes/trained.jsonl")[0], [], course.Episode.step

    def listening(episode, reply, *args, **kwargs):
        outcome = step(episode, reply, *args, **kwargs)
        if episode.seed == recorded["seed"]:
            said.append(reply.text)
            episode.done |= len(said) == turns
        return outcome

    monkeypatch.setattr(course.Episode, "step", listening)
    assert main(["eval", "building", "--policy", str(folder), "--episodes", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["seeds"] == [recorded["seed"]]
    assert said == [turn["reply"] for turn in recorded["turns"][:turns]]


def test_eval_gives_a_finished_runs_stored_replies(stored, capsys, monkeypatch):
    assert_evaluates_as_recorded(stored / "finished", 12, capsys, monkeypatch)


@pytest.mark.parametrize("flags", [[], ["--merged"]], ids=["adapter", "merged"])
def test_a_finished_run_exports_with_its_stored_replies(flags, stored, capsys):
    assert main(["export", str(stored / "finished"), "--out", "exported", "--json", *flags]) == 0
    check = json.loads(capsys.readouterr().out)
    assert check["same"] == check["checked"] > 0
    assert flags or torch.equal(weights("exported"), weights(stored / "finished/trained"))


@pytest.mark.parametrize("name", ["warm_start", "trained"])
def test_an_adapter_plays_as_it_did_away_from_its_run(name, stored):
    """The tiny model's replies are often invalid, so any change in how they are decoded shows."""
    agent = course.load_agent(course.get_profile("dry"), shutil.copytree(stored / "finished" / name, "mine"))
    assert_plays_as_recorded(agent, stored / f"finished/episodes/{name}.jsonl", 12)


@pytest.mark.parametrize("name", sorted({*SNAPSHOT["recorded_runs"], *(p.name for p in RECORDED.glob("*/"))}))
def test_a_recorded_run_opens_whole(name, tmp_path, monkeypatch):
    folder = shutil.copytree(course.recorded_run(name), tmp_path / name)
    assert_files_open_whole(folder)
    began = record(folder)
    if began["env"].startswith("reasoning-gym"):
        pytest.importorskip("reasoning_gym")
    monkeypatch.chdir(folder)  # its transcripts, if it had any, are kept there
    if borrowed := began["profile"].get("reward_model"):  # weights stay out of git, so a tiny one stands in
        RewardModel.new(TINY).save(borrowed)
    env = course.make_env(began["env"], began["task"], **began.get("source", {}).get("env_args", {}))
    run = course.Run(env, course.get_profile("cpu").but(**began["profile"]), folder, began["seed"])
    expected = (SNAPSHOT["settings"] if began["version"] == 1 else {}) | began["profile"]
    assert settings(run.profile, expected) == expected


@pytest.fixture
def building():
    adapter = (RECORDED / "building/trained/adapter_model.safetensors").read_bytes()
    assert hashlib.sha256(adapter).hexdigest() == SNAPSHOT["adapter_sha256"], "not the released adapter"
    return RECORDED / "building"


def test_the_released_smollm2_adapter_plays_as_it_did(building):
    agent = course.load_agent(course.get_profile("cpu"), building / "trained")
    assert_plays_as_recorded(agent, building / "episodes/trained.jsonl", 2)


def test_eval_gives_the_released_smollm2_runs_replies(building, capsys, monkeypatch):
    assert_evaluates_as_recorded(building, 1, capsys, monkeypatch)
