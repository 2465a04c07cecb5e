"""Test the GPU paths on a simulated T4: Unsloth's real trainer and Colab's package versions, on a CPU.

    python tools/simulate_t4.py [PYTEST OPTION ...]

It needs Linux on x86-64 with AVX2, and 6 GB for .venv-t4. docs/hardware.md says what a simulation can't show.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SUITE, VENV = ROOT / "tests" / "simulated_t4", ROOT / ".venv-t4"
PYTHON = str(VENV / "bin" / "python")
PYTHON_VERSIONS = ("3.13", "3.14")  # Colab has the first. Unsloth has no build for 3.15.
# Each file gets a process, as Unsloth patches the one that imports it. The lessons' first cells install the
# course, so they go first.
FILES = ["test_t4_lessons.py", "test_t4_unsloth.py", "test_t4_bitsandbytes.py"]
# The tests' gradients are sensitive to rounding in fp16, so newer CPUs take the same kernels as older ones.
KERNELS = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
NONE_SELECTED = 5  # pytest's exit status


def make_runtime() -> None:
    """A new environment each time, with what Colab starts with and nothing of the course."""
    make = ["-m", "venv", "--clear", str(VENV)]
    for version in PYTHON_VERSIONS:
        python = shutil.which(f"python{version}")
        pyenv = os.environ | {"PYENV_VERSION": version}  # its launcher runs only a version that is named
        if python and not subprocess.call([python, *make], env=pyenv):
            print(f"Using Python {version}. Colab has {PYTHON_VERSIONS[0]}.")
            break
    else:
        sys.exit(f"The simulation needs Python {' or '.join(PYTHON_VERSIONS)} on PATH.")
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "-r", str(SUITE / "colab.txt")]
    if subprocess.call(install):
        sys.exit("Installing Colab's packages failed, as pip says above.")


def run_suite(options: list[str]) -> bool:
    settings = {name: value for name, value in os.environ.items() if not name.startswith("GRPO_COURSE_")}
    settings.pop("PYTHONDONTWRITEBYTECODE", None)  # every process would compile torch's source again
    settings |= {"PYTHONPATH": f"{SUITE / 'site'}:{ROOT / 'lib'}", "OMP_NUM_THREADS": "1"} | KERNELS
    pytest = [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--disable-warnings", *options]
    statuses = {subprocess.call([*pytest, str(SUITE / file)], cwd=ROOT, env=settings) for file in FILES}
    return statuses - {NONE_SELECTED} == {0}


if __name__ == "__main__":
    if sys.argv[1:] in (["-h"], ["--help"]):
        print(__doc__)
        sys.exit(0)
    began = time.monotonic()
    make_runtime()
    passed = run_suite(sys.argv[1:])
    minutes = (time.monotonic() - began) / 60
    print(f"The simulated T4 {'passed' if passed else 'FAILED'} in {minutes:.1f} minutes. No GPU was used.")
    sys.exit(not passed)
