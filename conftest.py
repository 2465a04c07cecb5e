"""Tests and notebooks run in the dry profile unless GRPO_COURSE_PROFILE says otherwise."""

import os
import runpy
import tempfile
from pathlib import Path

import pytest

os.environ.setdefault("GRPO_COURSE_PROFILE", "dry")
if "PYTEST_XDIST_WORKER" in os.environ:  # workers that each take every core spend their time waiting
    os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each kernel and child process compiles the library anew
CHILD_SITE = Path(__file__).parent / "tests/child_site"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CHILD_SITE)]))
runpy.run_path(str(CHILD_SITE / "sitecustomize.py"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Each notebook starts with no earlier results, as on Colab, and leaves a learner's own runs alone."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRPO_COURSE_RUNS", folder)
        if item.path.suffix == ".ipynb" and os.environ["GRPO_COURSE_PROFILE"] == "dry":
            patch.setenv("HF_HUB_OFFLINE", "1")  # a dry lesson must need no download
            patch.setenv("HF_HUB_CACHE", folder)
        return (yield)
