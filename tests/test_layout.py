"""The layers, the public surface, and the module paths of earlier versions."""

import importlib
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import grpo_course as course
import pytest
from grpo_course.support.old_paths import MOVED

ROOT = Path(__file__).parents[1]


def test_each_layer_imports_only_those_below_it():
    linter = shutil.which("lint-imports", path=Path(sys.executable).parent)
    done = subprocess.run([linter, "--no-cache"], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", course.__all__)
def test_a_public_name_is_in_the_reference(name):
    assert getattr(course, name) is not None
    assert f"`{name}`" in (ROOT / "docs/reference.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("old", MOVED)
def test_an_old_module_path_can_be_imported(old):
    assert importlib.import_module(f"grpo_course.{old}").__name__ == f"grpo_course.{old}"


def test_a_pickle_from_version_0_1_opens():
    old = pickle.dumps(course.Reply("a"), 0).replace(b"core.replies", b"replies")
    assert b"grpo_course.replies" in old and pickle.loads(old) == course.Reply("a")
