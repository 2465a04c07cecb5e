"""The lessons' shape, their Colab set-up, and the recorded runs that they load."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from types import ModuleType, SimpleNamespace

import nbformat
import pytest
from grpo_course import (
    Episode,
    Run,
    get_profile,
    lesson_run,
    load_log,
    load_report,
    load_trajectories,
    make_env,
    recorded_run,
)
from grpo_course.cli import main
from grpo_course.storage.run_folder import RunFolder
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[1]
LESSONS = sorted((ROOT / "notebooks").glob("*.ipynb"))
RECORDED = sorted(path.name for path in (ROOT / "assets/runs").glob("*/"))


def tool(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "tools" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_has_a_badge_short_cells_and_clean_outputs(path):
    notebook, text = nbformat.read(path, 4), path.read_text(encoding="utf-8")
    assert "Open in Colab" in notebook.cells[0].source and "widgets" not in notebook.metadata
    opening, closing = notebook.cells[0].source, notebook.cells[-1].source
    assert "You will be able to" in opening and "**Time:**" in opening and "`cpu` profile" in opening
    assert "## What to remember" in closing and "## Further reading" in closing
    assert any("**Predict" in cell.source for cell in notebook.cells)
    assert notebook.metadata.grpo_course.profile == "cpu" and "widget-view" not in text
    assert all(cell.execution_count for cell in code_cells(path))
    assert max(len(cell.source.splitlines()) for cell in code_cells(path)) <= 40
    assert not re.search(
        r'"output_type": "error"|"name": "stderr"|site-packages|[ "\']/(tmp|home|root)/', text
    )


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *LESSONS], ids=lambda p: p.name
)
def test_links_lead_somewhere(path):
    text = path.read_text(encoding="utf-8")
    if path in LESSONS:
        text = "\n".join(
            cell.source for cell in nbformat.reads(text, 4).cells if cell.cell_type == "markdown"
        )
    links = re.findall(r"\]\((?!https?:|#)([\w./-]+\.\w+)[)#]", text)
    assert [link for link in links if not (path.parent / link).exists()] == []


def test_one_command_points_every_badge_and_first_cell_at_a_repository(tmp_path):
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks", ignore=shutil.ignore_patterns("runs"))
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    tool("set_repository").set_repository("some-teacher/course", tmp_path)
    assert 'repository = "some-teacher/course"' in (tmp_path / "pyproject.toml").read_text()
    for lesson in LESSONS:
        link, copy = (
            f"github/some-teacher/course/blob/main/notebooks/{lesson.name})",
            tmp_path / "notebooks" / lesson.name,
        )
        assert link in nbformat.read(copy, 4).cells[0].source and link in (tmp_path / "README.md").read_text(
            "utf-8"
        )
        assert 'REPOSITORY = "some-teacher/course"' in code_cells(copy)[0].source


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_on_colab_with_no_repository_the_first_cell_takes_an_upload(path, tmp_path, monkeypatch):
    (tools := tmp_path / "source/any-name/tools").mkdir(parents=True)
    (tools / "colab.py").write_text(
        f"def set_up(*given): open({str(tmp_path / 'called')!r}, 'w').write(given[0])"
    )
    archive, colab = shutil.make_archive(tmp_path / "upload", "zip", tmp_path / "source"), ModuleType("colab")
    colab.files = SimpleNamespace(upload=lambda: {archive: b""})
    cell = re.sub(r'REPOSITORY = ".*"', 'REPOSITORY = ""', code_cells(path)[0].source)
    cell = cell.replace("/content/course", (tmp_path / "course").as_posix())
    exec(cell, {})
    assert not (tmp_path / "called").exists()
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    exec(cell, {})
    assert (tmp_path / "called").read_text().split("+")[0] in ("scripts", "model", "training")


def test_colabs_own_torch_and_widgets_are_pinned_as_they_are():
    arguments, installed = tool("colab").pip_arguments, {"torch": "2.11.0+cu128", "ipywidgets": "7.7.1"}
    assert arguments("training", True, installed) == [
        f"{ROOT}[unsloth]",
        "torch==2.11.0+cu128",
        "ipywidgets==7.7.1",
    ]
    assert arguments("training", False, installed)[0] == str(ROOT)
    assert arguments("model+serve", True, installed)[0] == f"{ROOT}[serve,bitsandbytes]"
    assert "--no-deps" in arguments("scripts", True, installed)


def test_the_lessons_without_a_model_import_no_training_library():
    code = """import sys, grpo_course as c
c.audit, c.audit_table, c.plot_audit, c.plot_report, c.evaluate, c.Reward, c.scripted, c.collect
print(*sys.modules)"""
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "matplotlib" in loaded and not loaded & {"torch", "transformers", "filelock", "safetensors"}


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_runs_replies_still_earn_its_reported_scores(name):
    """These are also the stored files that every release must open."""
    folder = recorded_run(name)
    report, run = load_report(folder), RunFolder(folder)
    assert run.profile.name == "cpu" and run.record["command"] and run.record["hardware"]
    if run.profile.trains_directly and run.profile.minutes:
        assert load_log(folder)[-1]["seconds"] >= 60 * run.profile.minutes
    else:
        assert not run.profile.steps or len(load_log(folder)) == run.profile.steps
    if report["env"].startswith("reasoning-gym"):
        pytest.importorskip("reasoning_gym")
    options = run.record.get("source", {}).get("env_args", {})
    env, scores = make_env(report["env"], report["task"], **options), []
    for day in load_trajectories(folder / "episodes" / f"{run.final_policy}.jsonl"):
        episode = Episode.start(env, day.seed)
        for turn in day.turns:
            assert episode.prompt == turn.prompt
            episode.step(turn.said)
        scores.append(episode.score())
    assert fmean(scores) == pytest.approx(report["policies"][run.final_policy]["score"])


def test_the_core_lessons_were_recorded_within_35_minutes():
    assert sum(nbformat.read(path, 4).metadata.grpo_course.minutes for path in LESSONS[:7]) <= 35


def test_skipping_the_training_gives_the_recorded_adapters_with_their_own_model(monkeypatch):
    monkeypatch.setenv("GRPO_COURSE_SKIP_TRAINING", "1")
    run = lesson_run(make_env("building"), get_profile("dry"))
    assert run.profile.model == get_profile("cpu").model and run.evaluate()["verdict"]["passed"]
    for adapter in (run.warm_start(), run.train()):
        assert {w.dtype.name for w in load_file(adapter / "adapter_model.safetensors").values()} == {
            "float16"
        }
    assert lesson_run(make_env("incident"), get_profile("dry")).profile.name == "dry"


@pytest.mark.parametrize(("begun_with", "warm_steps"), [(None, 90), (45, 45)])
def test_a_lessons_warm_start_is_longer_unless_its_folder_began_otherwise(
    begun_with, warm_steps, tmp_path, monkeypatch
):
    monkeypatch.setenv("GRPO_COURSE_RUNS", str(tmp_path))
    env, profile = make_env("building"), get_profile("cpu")
    if begun_with:
        (Run(env, profile.following("warm_start"), tmp_path / "building-cpu").path / "warm_start").mkdir()
    run = lesson_run(env, profile)
    (run.path / "warm_start").mkdir(exist_ok=True)
    assert run.profile.warm_steps == warm_steps
    assert Run(env, profile, run.path).profile == run.profile  # as lesson 06 opens it


def test_the_recorded_adapter_plays_as_reported(capsys):
    assert main(["eval", "building", "--policy", str(recorded_run()), "--episodes=1", "--json"]) == 0
    (played,) = json.loads(capsys.readouterr().out)["policies"].values()
    assert played["score"] == pytest.approx(load_report(recorded_run())["policies"]["trained"]["scores"][0])
