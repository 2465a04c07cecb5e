"""Build the lessons and the docs into a static site with search, from the lessons' saved outputs.

    python tools/build_site.py [--out build/site]

It needs the `site` extra. A broken link fails the build.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

ROOT = Path(__file__).resolve().parents[1]
PUBLISHED = (
    "CHANGELOG.md",
    "notebooks/*.ipynb",
    "docs/*.md",
    "examples/*.py",
    "assets/runs/*.png",
    "LICENSE",
)
SETTINGS = {
    "project": "A hands-on course on GRPO",
    "html_title": "A hands-on course on GRPO",
    "extensions": ["myst_nb", "sphinxcontrib.mermaid"],
    "html_theme": "sphinx_book_theme",
    "html_show_copyright": False,
    "nb_execution_mode": "off",
    "myst_enable_extensions": ["dollarmath"],
    "myst_heading_anchors": 3,
    "myst_fence_as_directive": ["mermaid"],
    "suppress_warnings": ["misc.highlighting_failure"],  # a cell that begins with %%writefile is no Python
}


def contents(caption: str, pattern: str) -> str:
    return f"\n```{{toctree}}\n:hidden:\n:glob:\n:caption: {caption}\n\n{pattern}\n```\n"


def build(out: Path) -> int:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder)
        for file in (file for pattern in PUBLISHED for file in ROOT.glob(pattern)):
            copy = source / file.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        front = (ROOT / "README.md").read_text(encoding="utf-8")
        front += contents("Lessons", "notebooks/*") + contents("Docs", "docs/*\nCHANGELOG")
        (source / "index.md").write_text(front, encoding="utf-8")
        settings = SETTINGS | {"exclude_patterns": [".*"]}
        (source / "conf.py").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
        return build_main(["-q", "-W", "-d", str(source / ".doctrees"), folder, str(out)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "build/site")
    sys.exit(build(parser.parse_args().out))
