"""Train a finished run for longer, repeat it on other seeds, compare it, read its replies and talk to it."""

import io
import json
import shlex
import shutil
import statistics
from pathlib import Path

import grpo_course as course
import pytest
import toy
from commands import printed, refused, said
from grpo_course.cli import main
from grpo_course.views.groups import printable
from safetensors.torch import load_file

LAMP = ["run", f"{toy.__file__}:Lamp", "--set=test_episodes=12"]


def weights(adapter):
    return load_file(adapter / "adapter_model.safetensors")


def distance(one, other):
    return sum((weights(one)[name] - tensor).abs().sum() for name, tensor in weights(other).items())


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "seeds"
    assert main([*LAMP, "--seeds", "2", f"--out={folder}"]) == 0
    return folder


@pytest.fixture
def finished(seeded, tmp_path):
    return shutil.copytree(seeded / "seed-0", tmp_path / "run")


def test_more_steps_go_on_from_the_trained_adapter(finished, seeded, capsys):
    first = course.load_log(finished)
    report = printed(capsys, *LAMP, "--steps", 5, "--out", finished)
    log = course.load_log(finished)
    assert [row["step"] for row in log] == [1, 2, 3, 4, 5] and report["run"]["profile"]["steps"] == 5
    assert [row["reward"] for row in log[:4]] == [row["reward"] for row in first]
    assert log[4]["seconds"] > log[3]["seconds"]
    earlier = finished / "earlier" / "4"
    assert course.load_report(earlier) == course.load_report(seeded / "seed-0")
    assert distance(earlier / "trained", seeded / "seed-0" / "trained") == 0
    moved = distance(finished / "trained", earlier / "trained")
    assert 0 < moved < distance(finished / "trained", finished / "warm_start")


def test_more_minutes_count_the_time_already_spent(finished, capsys):
    spent = course.load_log(finished)[-1]["seconds"]
    printed(capsys, *LAMP, "--minutes", (spent + 0.5) / 60, "--out", finished)
    assert course.load_log(finished)[-1]["seconds"] >= spent + 0.49


def test_a_warm_start_run_goes_on_too(tmp_path):
    profile = course.get_profile("dry", recipe="warm_start", steps=0, test_episodes=2)
    for steps in (0, 2, 5):
        report = course.Run(toy.Cheatable(), profile.but(steps=steps), tmp_path).evaluate()
        assert report["subject"] == ("trained" if steps else "warm_start")
    assert [row["step"] for row in course.load_log(tmp_path)] == [1, 2, 3, 4, 5]
    assert distance(tmp_path / "trained", tmp_path / "earlier" / "2" / "trained") > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--steps=3"], "--steps above 4"), (["--steps=6", "--rank=4"], "lora_rank was 8, not 4")],
)
def test_anything_else_is_refused_and_nothing_moves(finished, flags, cause, capsys):
    assert cause in refused(capsys, *LAMP, *flags, "--out", finished)
    assert (finished / "report.json").exists() and not (finished / "earlier").exists()


def test_a_kill_while_the_old_results_move_loses_nothing(finished, seeded, capsys, monkeypatch):
    replace = Path.replace

    def killed(path, target):
        if path.name == "trained":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed)
        assert main([*LAMP, "--steps=6", "--out", str(finished)]) == 130
    printed(capsys, *LAMP, "--steps=6", "--out", finished)
    assert len(course.load_log(finished)) == 6
    assert distance(finished / "earlier" / "4" / "trained", seeded / "seed-0" / "trained") == 0


def test_seeds_are_reported_with_their_spread(seeded, capsys):
    (found,) = printed(capsys, *LAMP, "--seeds=0,1", "--out", seeded)["runs"].values()
    reports = [course.load_report(seeded / f"seed-{seed}") for seed in (0, 1)]
    scores = [report["policies"]["trained"]["score"] for report in reports]
    assert [seed["score"] for seed in found["seeds"]] == pytest.approx(scores)
    assert found["spread"] == pytest.approx(statistics.stdev(scores))
    assert shlex.split(reports[1]["run"]["command"])[-4:] == ["--seed", "1", "--out", str(seeded / "seed-1")]
    assert distance(seeded / "seed-0" / "trained", seeded / "seed-1" / "trained") > 0
    assert (seeded / "seeds.png").exists()


@pytest.mark.parametrize("seeds", ["1", "1,1", "x", "0,-1", "9999999999"])
def test_a_bad_list_of_seeds_is_refused(seeds, capsys):
    with pytest.raises(SystemExit):
        main([*LAMP, "--seeds", seeds, "--out", "unused"])
    assert "different seeds as in 3,4,5" in capsys.readouterr().err


def test_compare_gives_the_settings_that_differ_and_a_paired_lead(seeded, tmp_path, capsys):
    other = tmp_path / "$other$"
    report = printed(
        capsys, *LAMP, "--trl", "loss_type=dr_grpo", "--steps=12", "--learning-rate=0.01", "--out", other
    )
    first = seeded / "seed-0"
    command = ["compare", first, other, "--plot", tmp_path / "both.png"]
    found = printed(capsys, *command)
    assert found["settings"].keys() == {"steps", "learning_rate", "trl.loss_type"}
    ours, theirs = (own["policies"]["trained"]["scores"] for own in (report, course.load_report(first)))
    lead = found["runs"][str(other)]["lead"]
    assert lead["difference"] == pytest.approx(course.paired(ours, theirs).mean) and lead["episodes"] == 12
    assert "dr_grpo" in said(capsys, *command) and (tmp_path / "both.png").exists()
    assert len(course.plot_comparison(found).axes[0].lines) == 2


def test_runs_of_different_tasks_are_not_paired(seeded, tmp_path, capsys):
    found = course.compare_runs([seeded, course.recorded_run("building")])
    assert "can't be paired" in course.comparison_text(found)
    assert "not a run folder" in refused(capsys, "compare", seeded, tmp_path)


@pytest.mark.parametrize(
    "settings", [{}, {"recipe": "warm_start"}, {"recipe": "warm_start", "groups": "episodes"}]
)
def test_saved_replies_agree_with_the_log(settings, tmp_path):
    course.Run(toy.Lamp(), course.get_profile("dry", steps=2, **settings), tmp_path).train()
    for row in course.load_log(tmp_path):
        groups = course.load_replies(tmp_path, int(row["step"]))
        replies = [reply for group in groups for reply in group["replies"] for _ in range(reply["count"])]
        assert statistics.fmean(reply["reward"] for reply in replies) == pytest.approx(
            row["reward"], abs=1e-3
        )
        for group in groups:
            assert sum(r["count"] * r["advantage"] for r in group["replies"]) == pytest.approx(0, abs=0.01)
            best = group["replies"][0]
            assert best["reward"] == max(reply["reward"] for reply in group["replies"])
            right = {"door": int(group["prompt"] == "on")}
            assert best["reward"] < 1 or json.loads(best["text"]) == right


def test_replies_are_browsed_by_step(finished, capsys):
    assert "Step 2 of 4, group 1" in said(capsys, "replies", finished, "--step", 2)
    assert "steps 1 to 4, and none for 9" in refused(capsys, "replies", finished, "--step", 9)
    panel = course.replies_widget(finished)
    panel.controls["step"].value = 2
    assert f"{course.load_replies(finished, 2)[0]['replies'][0]['advantage']:+.2f}" in panel.columns[0].value
    assert printable("a\x1b[2J\n") == "a\\x1b[2J\n"


def test_chat_gives_the_replies_of_the_test_under_the_same_constraint(finished, capsys, monkeypatch):
    turns = [t.turns[0] for t in course.load_trajectories(finished / "episodes" / "trained.jsonl")]
    typed = "".join(f"{turn.prompt}\n\n" for turn in turns) + "two\\\nlines"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    *replies, last = said(capsys, "chat", finished).splitlines()
    assert replies == [turn.reply for turn in turns] and json.loads(last).keys() == {"door"}
