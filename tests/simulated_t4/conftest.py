"""These tests need the simulated T4, which tools/simulate_t4.py provides. Any other run leaves them out."""

import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

if find_spec("t4_card") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ.pop("GRPO_COURSE_PROFILE", None)  # the card picks the profile, as on Colab

ROOT = Path(__file__).parents[2]
BUILD_MODEL = """
import sys
from grpo_course.models.tiny import tiny_model, tiny_tokenizer
tokenizer = tiny_tokenizer()
tokenizer.save_pretrained(sys.argv[1])
tiny_model(tokenizer, "qwen2").save_pretrained(sys.argv[1])
"""


def pytest_pycollect_makemodule(module_path):
    """The other files import what lesson 05's first cell installs, and that test may not be selected."""
    if module_path.name != "test_t4_lessons.py" and find_spec("unsloth") is None:
        colab = runpy.run_path(str(ROOT / "tools/colab.py"))
        colab["install"]("training", True, colab["versions"]())


@pytest.fixture(scope="session")
def build_model():
    """A tiny random Qwen2, the t4 profile's family. Another process builds it, so Unsloth can come first."""

    def build():
        folder = Path(sys.prefix, "tiny-qwen2")
        if not (folder / "model.safetensors").exists():
            plain = os.environ | {"PYTHONPATH": str(ROOT / "lib")}
            subprocess.run([sys.executable, "-c", BUILD_MODEL, folder], env=plain, check=True)
        return str(folder)

    return build


@pytest.fixture(scope="session")
def small(build_model, tmp_path_factory):
    """The t4 profile, cut down to a tiny model and a few short steps. It works in an empty folder."""
    from grpo_course import get_profile

    os.chdir(tmp_path_factory.mktemp("work"))
    profile = get_profile(model=build_model(), steps=4, prompts_per_step=4, group_size=4, prompts_per_pass=2)
    assert profile.name == "t4"
    return profile.but(learning_rate=2e-3, checkpoint_every=2, validate_every=0, test_episodes=4)
