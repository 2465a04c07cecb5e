"""Set the course up in .venv, then use it.

python start.py                 open JupyterLab on the first lesson
python start.py test            run ruff, mypy, the tests and every notebook
python start.py test --newest   the same, with the newest versions that pyproject.toml allows
python start.py bundle DIR      copy the course, its packages and its models to a folder that works offline
python start.py COMMAND ...     run grpo-course COMMAND ...
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV, OFFLINE = ROOT / ".venv", ROOT / "offline"  # only a bundle has the second
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PINNED = ["-r", "requirements.txt", "-e", "."]
EXTRAS = "bitsandbytes,diplomacy,gguf,gym,lessons,math,serve,tensorboard,test,textarena"
NEWEST = ["--upgrade", "--upgrade-strategy=eager", "-e", f".[{EXTRAS}]"]
LAB_OPTIONS = [
    "--ServerApp.root_dir=.",
    "--ContentsManager.pre_save_hook=grpo_course.views.saving.keep_still_forms",
]
CHECKS = [
    ["ruff", "check", "."],
    ["ruff", "format", "--check", "."],
    ["mypy"],
    ["pytest", "-n", "2", "--dist", "loadfile", "--no-loadscope-reorder", "--nbmake", "tests", "notebooks"],
]
# The platforms that the pinned wheels exist for.
OLDEST_PYTHON, NEWEST_PYTHON = (3, 13), (3, 15)
OLDEST_MACOS, OLDEST_GLIBC = (14,), (2, 28)
NO_CPU_BUILD = """This machine has no NVIDIA GPU, and pip's usual torch for Linux brings about 3 GB of CUDA.
The CPU build is 0.2 GB. PyTorch's "Get Started" page gives its address: choose Linux, Pip and CPU."""


def unsupported() -> "str | None":
    """Why the pinned wheels don't exist for this Python on this machine."""

    def numbers(version: str) -> "tuple[int, ...]":
        return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())

    if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        oldest, newest = (".".join(map(str, version)) for version in (OLDEST_PYTHON, NEWEST_PYTHON))
        return f"Python {platform.python_version()}. Start it with one from {oldest} to {newest}"
    system, machine = platform.system(), platform.machine()
    if system == "Windows" and sysconfig.get_platform() != "win-amd64":  # of Python, which may be emulated
        return "Windows on ARM, or a 32-bit Python. Use Python's x64 installer, WSL or Colab"
    if system == "Darwin" and machine != "arm64":
        return "Intel Macs, or an Intel Python on another Mac. Use an arm64 Python or Colab"
    if system == "Darwin" and numbers(platform.mac_ver()[0]) < OLDEST_MACOS:
        return f"macOS {platform.mac_ver()[0]}. Update to {OLDEST_MACOS[0]} or later, or use Colab"
    if system == "Linux" and machine not in ("x86_64", "aarch64"):
        return f"Linux on {machine}. Use a 64-bit Intel, AMD or ARM system, or Colab"
    if system == "Linux" and numbers(platform.libc_ver()[1]) < OLDEST_GLIBC:
        return "a Linux without glibc 2.28 or later, such as Alpine or CentOS 7. Use another, or Colab"
    return None


def prefer_cpu_torch() -> None:
    """On Linux with no GPU, install torch's CPU build if pip or the user knows where that is."""
    if platform.system() != "Linux" or shutil.which("nvidia-smi") or any(VENV.glob("lib/*/*/torch")):
        return
    lines = (ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()
    pin = next(line for line in lines if line.startswith("torch=="))
    install = [str(PYTHON), "-m", "pip", "install", "--no-deps", f"{pin}+cpu"]
    if not subprocess.call(install, stdin=subprocess.DEVNULL, stdout=sys.stderr, stderr=subprocess.DEVNULL):
        return
    print(NO_CPU_BUILD, file=sys.stderr)
    if not sys.stdin.isatty():
        print("Set PIP_EXTRA_INDEX_URL to that address to use it. Taking the usual build.", file=sys.stderr)
        return
    print("Paste the address, or press Enter for the usual build: ", end="", file=sys.stderr, flush=True)
    if words := sys.stdin.readline().split():  # the page's whole command ends with the address
        require([*install, "--index-url", words[-1]], f"pip found no {pin}+cpu there. Run this again.")


def has_usable_venv() -> bool:
    """Whether .venv has pip and a supported Python, which need not be the one that runs this script."""
    probe = f"import pip, sys; sys.exit(not {OLDEST_PYTHON} <= sys.version_info[:2] <= {NEWEST_PYTHON})"
    return PYTHON.exists() and not subprocess.call([str(PYTHON), "-c", probe], stderr=subprocess.DEVNULL)


def set_up(packages: "list[str]") -> None:
    """Install, unless these very requirements were installed for this folder before."""
    wanted = b"".join((ROOT / name).read_bytes() for name in ("requirements.txt", "pyproject.toml"))
    digest, marker = hashlib.sha256(wanted + bytes(ROOT)).hexdigest(), VENV / "installed"
    if packages == PINNED and PYTHON.exists() and marker.exists() and marker.read_text() == digest:
        return
    if (packages == PINNED or sys.version_info < OLDEST_PYTHON) and (what := unsupported()):
        sys.exit(f"Nothing was installed: the course's packages are not built for {what}.")
    print("Installing into .venv. The first time takes a few minutes.", file=sys.stderr)
    marker.unlink(missing_ok=True)
    if not has_usable_venv():
        require(
            [sys.executable, "-m", "venv", "--clear", str(VENV)],
            "Making .venv failed. On Debian or Ubuntu, install python3-venv. Don't run from a USB stick.",
        )
    install, advice = [str(PYTHON), "-m", "pip", "install", *packages], "Fix that and run this again."
    if OFFLINE.is_dir():
        install += ["--no-index", "--find-links", str(OFFLINE / "wheels")]
        advice = "A bundle suits only the systems and Python versions in offline/made-on.txt."
    elif packages == PINNED:
        prefer_cpu_torch()
    require(install, f"Installing failed, as pip says above. {advice}")
    if packages == PINNED:
        marker.write_text(digest)


def require(command: "list[str]", advice: str) -> None:
    if subprocess.call(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr):
        sys.exit(advice)


def run(arguments: "list[str]", folder: "Path | None" = None, **settings: str) -> int:
    """Run .venv's Python. Ctrl-C reaches it too, so wait for it to stop in its own way."""
    settings |= {"PATH": os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")]), "PYTHONUTF8": "1"}
    if OFFLINE.is_dir():
        settings |= {"HF_HUB_CACHE": str(OFFLINE / "models"), "HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen([str(PYTHON), *arguments], cwd=folder, env={**os.environ, **settings})
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:
            continue


def test() -> int:
    for check in CHECKS:
        print("$", *check, flush=True)
        if status := run(["-m", *check], ROOT, GRPO_COURSE_PROFILE="dry"):
            return status
    return 0


def main(arguments: "list[str]") -> int:
    if arguments in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    set_up(NEWEST if arguments == ["test", "--newest"] else PINNED)
    if not arguments:
        as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        return run(["-m", "jupyterlab", *LAB_OPTIONS, "notebooks/00_setup.ipynb", *as_root], ROOT)
    if arguments in (["test"], ["test", "--newest"]):
        return test()
    if arguments[0] == "bundle":
        return run([str(ROOT / "tools" / "bundle.py"), *arguments[1:]])
    return run(["-m", "grpo_course", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
