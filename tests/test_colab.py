"""What a lesson asks Colab for, and what its set-up does when an install goes wrong. pip is not run."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import nbformat
import pytest
from grpo_course.checks import doctor

ROOT = Path(__file__).parents[1]
COLAB = runpy.run_path(str(ROOT / "tools/colab.py"))
CONFLICT = "ERROR: Cannot install unsloth and torch==2.15.0 because these versions conflict."


@pytest.fixture
def pip(monkeypatch, tmp_path):
    """Lists what pip was asked to install. Its `effect` gets each, and returns an error or nothing."""
    fake = SimpleNamespace(asked=[], effect=lambda _: None)

    def run(command, **_):
        fake.asked.append(command[4].removeprefix(str(ROOT)))
        error = fake.effect(fake.asked[-1])
        return subprocess.CompletedProcess(command, int(bool(error)), "", error or "")

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setenv(COLAB["REPLACED"], "")  # so that it is put back afterwards
    monkeypatch.delenv(COLAB["REPLACED"])
    monkeypatch.chdir(tmp_path)
    return fake


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_lesson_with_a_model_asks_for_a_t4_and_says_how_to_choose_one(path):
    notebook = nbformat.read(path, 4)
    has_model = '["set_up"]("scripts' not in notebook.cells[1].source
    asked = notebook.metadata.get("accelerator"), notebook.metadata.get("colab", {}).get("gpuType")
    assert asked == (("GPU", "T4") if has_model else (None, None))
    assert ("Change runtime type > T4 GPU" in notebook.cells[0].source) == has_model


def test_a_runtime_with_no_gpu_is_pointed_out(pip, monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda _: None)
    COLAB["set_up"]("training", False)
    assert pip.asked == [""] and "Change runtime type" in capsys.readouterr().out


def test_if_unsloth_cannot_be_installed_bitsandbytes_is_and_that_is_said(pip, capsys):
    pip.effect = lambda extras: CONFLICT if "unsloth" in extras else None
    COLAB["set_up"]("training+serve", False)
    assert pip.asked == ["[serve,unsloth]", "[serve,bitsandbytes]"]
    assert f"{CONFLICT}\nInstalling bitsandbytes instead" in capsys.readouterr().out


@pytest.mark.parametrize(("needs", "tries"), [("training", 2), ("model", 1)])
def test_any_other_failure_shows_what_pip_said(needs, tries, pip):
    pip.effect = lambda _: "ERROR: No space left on device"
    with pytest.raises(RuntimeError, match="No space left"):
        COLAB["set_up"](needs, False)
    assert len(pip.asked) == tries


@pytest.mark.parametrize("loaded", [True, False])
def test_a_package_replaced_while_in_use_needs_a_restart_however_often_the_cell_is_run(
    loaded, pip, tmp_path, monkeypatch
):
    (about := tmp_path / "arrows-1.dist-info").mkdir()
    (about / "top_level.txt").write_text("arrows")

    def install(version):
        (about / "METADATA").write_text(f"Name: arrows\nVersion: {version}\n")

    install(1)
    monkeypatch.syspath_prepend(tmp_path)
    pip.effect = lambda _: install(2)
    if not loaded:
        COLAB["set_up"]("model", False)
        assert Path.cwd() == ROOT.resolve()
        return
    monkeypatch.setitem(sys.modules, "arrows", ModuleType("arrows"))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"another arrows\. Choose Runtime > Restart session"):
            COLAB["set_up"]("model", False)


def test_the_doctor_prescribes_a_restart_for_a_replaced_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)  # importing it now fails
    assert "Delete .venv" in doctor._package("datasets").detail
    monkeypatch.setitem(sys.modules, "google.colab", ModuleType("colab"))
    assert "Restart session" in doctor._package("datasets").detail
    monkeypatch.setitem(sys.modules, "pyarrow", SimpleNamespace(__version__="18.1.0"))
    check = doctor._package("datasets")
    assert not check.ok and "pyarrow 18.1.0 was in use" in check.detail and ".venv" not in check.detail
