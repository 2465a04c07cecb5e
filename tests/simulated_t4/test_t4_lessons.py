"""Lessons 00 and 05 from their first cell, which really installs the course, on the simulated T4."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

SUITE = Path(__file__).parent
ROOT = SUITE.parents[1]
OPEN_COLAB = """import sys, types
sys.modules["google.colab"] = colab = types.ModuleType("google.colab")
colab.__spec__ = types.SimpleNamespace(name="google.colab", origin=None, submodule_search_locations=None)
colab.files = types.SimpleNamespace(upload=lambda: {{{archive!r}: b""}})
"""
SMALL = {
    "WARM_STEPS": 25,
    "WARM_LEARNING_RATE": 0.01,
    "STEPS": 4,
    "PROMPTS_PER_STEP": 2,
    "GROUP_SIZE": 4,
    "VALIDATE_EVERY": 4,
    "VALIDATION_EPISODES": 2,
    "TEST_EPISODES": 2,
}


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    """Colab's working folder, with the zip that a learner would upload."""
    folder = tmp_path_factory.mktemp("content")
    junk = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in ("lib", "tools", "assets"):
        shutil.copytree(ROOT / name, folder / "source" / name, ignore=junk)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    shutil.make_archive(folder / "course", "zip", folder / "source")
    (folder / "nvidia-smi").write_text("#!/bin/sh\nexit 1\n")  # the set-up cell only looks for it
    (folder / "nvidia-smi").chmod(0o755)
    return folder


def play(name, content, cells=None, first="", **settings):
    """Run a lesson in a new kernel, and return all that it printed."""
    notebook = nbformat.read(ROOT / "notebooks" / name, 4)
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"][:cells]
    code[0] = re.sub(r'REPOSITORY = ".*"', 'REPOSITORY = ""', code[0])
    code[0] = code[0].replace("/content/course", str(content / "course"))
    opening = OPEN_COLAB.format(archive=str(content / "course.zip")) + first
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in (opening, *code)]
    path = os.pathsep.join([str(content), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {f"GRPO_COURSE_{key}": str(value) for key, value in settings.items()}
    variables |= {"PYTHONPATH": str(SUITE / "site"), "PATH": path}  # the course comes from the install
    NotebookClient(notebook, timeout=900).execute(cwd=content, env=os.environ | variables)
    return "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)


def test_a_package_replaced_under_the_kernel_asks_for_a_restart(content):
    """Colab has had pyarrow 18, which is too old for datasets, and pandas imports it."""
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "pyarrow==18.1.0"], check=True)
    with pytest.raises(
        CellExecutionError, match=r"already loaded another pyarrow\. Choose Runtime > Restart"
    ):
        play("00_setup.ipynb", content, cells=1, first="import pandas")


def test_lesson_00(content, build_model):
    printed = play("00_setup.ipynb", content, first="import pandas", MODEL=build_model(), STEPS=2)
    assert "FAIL" not in printed and "Tesla T4" in printed and "t4: " in printed
    assert "Back end: half (fp16)" in printed and "valid: False" in printed
    assert printed.count("of 60 right") == 2


def test_lesson_05(content, build_model):
    printed = play("05_training.ipynb", content, MODEL=build_model(), **SMALL)
    assert "Back end: unsloth (4-bit weights, fp16)" in printed and "adapter_model.safetensors" in printed
    assert "max_length" not in printed and "beta = 0" not in printed
    pinned = dict(line.split("==") for line in (SUITE / "colab.txt").read_text().splitlines() if "==" in line)
    for name in ("torch", "ipywidgets", "numpy", "pandas"):
        assert version(name) == pinned[name]
