"""The starter and the offline bundle, short of installing anything."""

import io
import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download

ROOT = Path(__file__).parents[1]
BUNDLE = runpy.run_path(str(ROOT / "tools/bundle.py"))


def test_a_bundle_holds_the_course_and_installs_from_its_own_wheels(tmp_path, monkeypatch):
    BUNDLE["copy_course"](tmp_path)
    assert (tmp_path / "assets/runs/building/warm_start").is_dir() and not (
        tmp_path / "notebooks/runs"
    ).exists()
    (tmp_path / "offline").mkdir()
    (tmp_path / ".venv").mkdir()
    start, commands = runpy.run_path(str(tmp_path / "start.py")), []
    monkeypatch.setattr(subprocess, "call", lambda command, **_: commands.append(command))
    start["set_up"](start["PINNED"])
    assert commands[-1][-3:] == ["--no-index", "--find-links", str(tmp_path.resolve() / "offline/wheels")]


def test_a_copied_model_is_found_offline(tmp_path):
    (snapshot := tmp_path / "cache/models--some--model/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    BUNDLE["copy_model"](snapshot, tmp_path / "models")
    found = hf_hub_download("some/model", "config.json", cache_dir=tmp_path / "models", local_files_only=True)
    assert Path(found).read_text() == "{}"


def test_a_bundle_never_writes_over_other_files(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for folder in (tmp_path, ROOT / "inside"):
        with pytest.raises(SystemExit, match="new folder"):
            BUNDLE["bundle"](folder, [])
    assert (tmp_path / "README.md").read_text() == "mine"


def test_help_needs_no_install():
    assert "bundle DIR" in subprocess.check_output([sys.executable, ROOT / "start.py", "--help"], text=True)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Run the starter's set-up on a described machine, and return what pip was asked to install."""
    for name in ("start.py", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    start = runpy.run_path(str(tmp_path / "start.py"))

    def set_up(
        system="Linux", chip="x86_64", release="2.36", python=(3, 14, 1), gpu=False, typed=None, has=""
    ):
        def call(command, **_):
            set_up.commands.append(" ".join(command[2:]))
            return command[-1].endswith("+cpu") and has != "cpu build"

        keyboard = io.StringIO(typed)
        keyboard.isatty = lambda: typed is not None
        own = SimpleNamespace(**vars(sys) | {"version_info": python, "stdin": keyboard})
        monkeypatch.setitem(start["set_up"].__globals__, "sys", own)
        with monkeypatch.context() as patch:
            patch.setattr(platform, "system", lambda: system)
            patch.setattr(platform, "machine", lambda: chip)
            patch.setattr(platform, "mac_ver", lambda: (release,))
            patch.setattr(platform, "libc_ver", lambda: ("glibc", release))
            patch.setattr(sysconfig, "get_platform", lambda: f"win-{chip.lower()}")
            patch.setattr(shutil, "which", lambda _: gpu)
            patch.setattr(subprocess, "call", call)
            start["set_up"](start["PINNED"])
        return [line.removeprefix("pip install ") for line in set_up.commands[1:]]

    set_up.commands = []
    return set_up


@pytest.mark.parametrize(
    ("described", "message"),
    [
        ({"python": (3, 12, 9)}, "from 3.13 to 3.15"),
        ({"python": (3, 16, 0)}, "from 3.13 to 3.15"),
        ({"system": "Darwin", "chip": "arm64", "release": "13.6.1"}, "macOS 13.6.1"),
        ({"system": "Darwin", "release": "15.1"}, "Intel Macs"),
        ({"system": "Windows", "chip": "ARM64"}, "Windows on ARM"),
        ({"chip": "armv7l"}, "Linux on armv7l"),
        ({"release": "2.17"}, "glibc 2.28"),
        ({"release": ""}, "Alpine"),
    ],
)
def test_a_machine_with_no_wheels_is_told_before_anything_is_installed(described, message, machine):
    with pytest.raises(SystemExit, match=message):
        machine(**described)
    assert machine.commands == []


@pytest.mark.parametrize(
    "described",
    [
        {"system": "Darwin", "chip": "arm64", "release": "14.0"},
        {"system": "Windows", "chip": "AMD64"},
        {"gpu": True},
    ],
)
def test_other_machines_get_the_usual_torch(described, machine):
    assert machine(**described) == ["-r requirements.txt -e ."]


@pytest.mark.parametrize("minor_version", [13, 14, 15])
def test_each_supported_python_installs_the_requirements(minor_version, machine):
    assert machine(python=(3, minor_version, 1), gpu=True) == ["-r requirements.txt -e ."]


@pytest.mark.parametrize("is_supported", [True, False])
def test_existing_venv_is_recreated_only_if_its_python_is_unsupported(is_supported, tmp_path):
    for name in ("start.py", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    start, commands = runpy.run_path(str(tmp_path / "start.py"))["set_up"].__globals__, []
    start |= {"PYTHON": Path(sys.executable), "prefer_cpu_torch": lambda: None, "unsupported": lambda: None}
    start |= {"require": lambda command, _: commands.append(command[2:4])}
    if not is_supported:
        start["OLDEST_PYTHON"] = (3, sys.version_info.minor + 1)
    start["set_up"](start["PINNED"])
    assert commands == ([] if is_supported else [["venv", "--clear"]]) + [["pip", "install"]]


def test_linux_with_no_gpu_takes_a_cpu_build_that_pip_can_find(machine, capsys):
    first, _ = machine(has="cpu build")
    assert first.endswith("+cpu") and "CUDA" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "pasted"), [(None, False), ("\n", False), ("pip3 install -i ADDRESS\n", True)]
)
def test_otherwise_it_warns_of_the_download_and_takes_an_address(typed, pasted, machine, capsys):
    *before, last = machine(typed=typed)
    assert "3 GB of CUDA" in capsys.readouterr().err and last.startswith("-r requirements.txt")
    assert before[-1].endswith("+cpu --index-url ADDRESS") == pasted
