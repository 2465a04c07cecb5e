"""Run lessons with the `cpu` profile, and keep their outputs and their times in the notebooks.

    python tools/refresh_lessons.py            every lesson, in order
    python tools/refresh_lessons.py 02 05      those whose names start so

Each runs alone, in a new kernel and an empty folder. `--folder DIR` works there instead, and reuses its runs.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import nbformat
from grpo_course.support.machine import hardware
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
WIDGET = "application/vnd.jupyter.widget-view+json"


def tidy(outputs: list[Any]) -> list[Any]:
    """Join printed text, keep only a progress bar's last state, and of a widget only its still form."""
    kept: list[Any] = []
    for output in outputs:
        if "text/html" in output.get("data", {}):
            output.data.pop(WIDGET, None)
        if output.output_type == "stream" and kept and kept[-1].get("name") == output.name:
            kept[-1].text += output.text
        elif WIDGET not in output.get("data", {}):
            kept.append(output)
    for output in kept:
        if output.output_type == "stream":
            lines = re.sub(r"\r[^\n]*\Z", "", output.text).split("\n")  # a bar that a figure interrupted
            output.text = "\n".join(line.rstrip("\r").rpartition("\r")[2].rstrip() for line in lines)
    return [output for output in kept if output.get("text", "shown").strip()]


def refresh(path: Path, folder: str) -> float:
    notebook, started = nbformat.read(path, 4), time.perf_counter()
    metadata = dict(notebook.metadata)
    NotebookClient(notebook, timeout=None, record_timing=False).execute(cwd=folder)
    minutes = round((time.perf_counter() - started) / 60, 1)
    ran = {"profile": "cpu", "minutes": minutes, "hardware": hardware()}
    notebook.metadata = nbformat.from_dict(metadata | {"grpo_course": ran})
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = tidy(cell.outputs)
    nbformat.write(notebook, path)
    return minutes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("starts", nargs="*", default=[""], metavar="NUMBER")
    parser.add_argument("--folder", type=Path, metavar="DIR")
    args = parser.parse_args()
    paths = [path for path in sorted(FOLDER.glob("*.ipynb")) if path.name.startswith(tuple(args.starts))]
    if not paths:
        parser.error(f"no lesson's name starts with {' or '.join(args.starts)}")
    if args.folder:
        args.folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(GRPO_COURSE_PROFILE="cpu", GRPO_COURSE_RUNS="runs", GRPO_COURSE_SKIP_TRAINING="0")
    for path in paths:
        with tempfile.TemporaryDirectory() as empty:
            print(f"{path.name}: {refresh(path, str(args.folder or empty))} minutes", flush=True)


if __name__ == "__main__":
    main()
