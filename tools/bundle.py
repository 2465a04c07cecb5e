"""Copy the course, its packages and its models to a folder from which it installs and runs offline.

    python start.py bundle DIR

Packages suit one system and one version of Python. Run it again with the same DIR on each kind of machine.
"""

import argparse
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from grpo_course.settings.profiles import Profile
from grpo_course.settings.recipes import VERSION_1
from huggingface_hub import snapshot_download

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("assets", "benchmarks", "docs", "examples", "lib", "notebooks", "tests", "tools")
FILES = (
    "CHANGELOG.md",
    "LICENSE",
    "README.md",
    "conftest.py",
    "pyproject.toml",
    "requirements.txt",
    "start.py",
)
MODELS = (Profile.model, Profile.reward_base, str(VERSION_1["reward_base"]))
MODEL_FILES = [
    "config.json",
    "generation_config.json",
    "*token*.json",
    "*.jinja",
    "*.txt",
    "vocab.json",
    "model*.safetensors*",
]


def copy_course(out: Path) -> None:
    def left_out(folder: str, names: list[str]) -> list[str]:
        mine = ["runs"] if Path(folder).name == "notebooks" else []
        return [
            n for n in names if n in ("__pycache__", ".ipynb_checkpoints", *mine) or n.endswith(".egg-info")
        ]

    for name in FOLDERS:
        shutil.copytree(
            ROOT / name, out / name, ignore=left_out, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
    for name in FILES:
        shutil.copyfile(ROOT / name, out / name)


def copy_model(snapshot: Path, models: Path) -> None:
    """The Hub cache's own layout, but with real files: a USB stick can't hold its links."""
    home = models / snapshot.parents[1].name
    shutil.copytree(
        snapshot, home / "snapshots" / snapshot.name, dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    (home / "refs").mkdir(exist_ok=True)
    (home / "refs" / "main").write_text(snapshot.name)


def bundle(out: Path, models: list[str]) -> None:
    if (
        out == ROOT
        or ROOT in out.parents
        or (out.exists() and any(out.iterdir()) and not (out / "offline").is_dir())
    ):
        sys.exit(f"Choose a new folder outside the course, or an earlier bundle, not {out}.")
    (offline := out / "offline").mkdir(parents=True, exist_ok=True)
    copy_course(out)
    for name in models:
        copy_model(Path(snapshot_download(name, allow_patterns=MODEL_FILES)), offline / "models")
    wanted = ["-r", str(ROOT / "requirements.txt"), "setuptools>=77", "--wheel-dir", str(offline / "wheels")]
    if subprocess.call([sys.executable, "-m", "pip", "wheel", "--quiet", *wanted]):
        sys.exit("Fetching the packages failed, as pip says above. Run this again to carry on.")
    with (offline / "made-on.txt").open("a", encoding="utf-8") as file:
        print(
            f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
            file=file,
        )
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    print(f"Wrote {size / 1e9:.1f} GB to {out}. Copy it to each laptop, and run `python start.py` there.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--model", action="append", default=[], help="a further model to include")
    args = parser.parse_args()
    try:
        bundle(args.folder.resolve(), [*MODELS, *args.model])
    except OSError as failure:
        sys.exit(f"The bundle is not complete: {failure}")
