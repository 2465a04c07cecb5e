"""What a lesson's first cell runs on Colab, once it has fetched the course."""

import importlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions, packages_distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Colab's torch matches its drivers, a newer ipywidgets shows nothing there, and it has loaded the rest.
KEPT = ("torch", "torchvision", "ipywidgets", "numpy", "pandas", "matplotlib")
REPLACED = "COURSE_PACKAGES_REPLACED"  # in the environment, so that it lasts just as long as the kernel


def pip_arguments(needs: str, gpu: bool, installed: dict[str, str]) -> list[str]:
    """`needs` is `scripts` (no model), `model`, or `training` (with Unsloth, if there is a GPU).

    Extras may follow, as in `model+serve`.
    """
    needs, *extras = needs.split("+")
    if needs == "scripts":
        return ["--no-deps", str(ROOT)]  # Colab has all that the environments and the plots import
    extras += [{"model": "bitsandbytes", "training": "unsloth"}[needs]] if gpu else []
    extra = f"[{','.join(extras)}]" if extras else ""
    return [f"{ROOT}{extra}", *(f"{name}=={installed[name]}" for name in KEPT if name in installed)]


def versions() -> dict[str, str]:
    """Of two copies of a package, Python imports the first."""
    return {(package.name or "").lower(): package.version for package in reversed(list(distributions()))}


def pip(arguments: list[str]) -> str | None:
    """Install, or return what pip said. A notebook doesn't show a subprocess's own output."""
    done = subprocess.run(
        [sys.executable, "-m", "pip", "install", *arguments], capture_output=True, text=True
    )
    return f"{done.stdout[-1500:]}\n{done.stderr[-3000:]}" if done.returncode else None


def install(needs: str, gpu: bool, installed: dict[str, str]) -> None:
    complaint = pip(pip_arguments(needs, gpu, installed))
    if complaint and gpu and needs.startswith("training"):
        errors = [line for line in complaint.splitlines() if line.startswith("ERROR")]
        print(f"Unsloth can't be installed beside torch {installed.get('torch')}.", *errors[:1])
        print("Installing bitsandbytes instead. The algorithm is the same.")
        complaint = pip(pip_arguments(needs.replace("training", "model"), gpu, installed))
    if complaint:
        raise RuntimeError(f"pip failed:\n{complaint}")


def require_fresh_kernel(before: dict[str, str]) -> None:
    """A kernel keeps what it has imported. pandas, for one, imports pyarrow, which pip may then replace."""
    importlib.invalidate_caches()
    changed = {name for name, version in versions().items() if before.get(name, version) != version}
    if changed:
        owners = packages_distributions()
        loaded = {owner.lower() for module in list(sys.modules) for owner in owners.get(module, [])}
        if changed & loaded:
            os.environ[REPLACED] = ", ".join(sorted(changed & loaded))
    if REPLACED in os.environ:
        raise RuntimeError(
            f"The course is installed, but this session had already loaded another {os.environ[REPLACED]}. "
            "Choose Runtime > Restart session, and run this cell again."
        )


def set_up(needs: str, use_drive: bool) -> None:
    installed, gpu = versions(), bool(shutil.which("nvidia-smi"))
    if not gpu and not needs.startswith("scripts"):
        print("This runtime has no GPU. For one, choose Runtime > Change runtime type > T4 GPU.")
    print("Installing the course.")
    install(needs, gpu, installed)
    require_fresh_kernel(installed)
    os.chdir(ROOT)
    if use_drive:
        from google.colab import drive

        drive.mount("/content/drive")
        os.environ["GRPO_COURSE_RUNS"] = "/content/drive/MyDrive/grpo-course"
    print("Runs are kept on your Drive." if use_drive else "Runs last only as long as this machine.")
