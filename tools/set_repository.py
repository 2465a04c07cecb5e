"""Point every Colab badge and first cell at a GitHub repository.

    python tools/set_repository.py OWNER/NAME     after publishing the course, or forking it
    python tools/set_repository.py ""             back to none: Colab then asks for a zip of the course

The setting is `repository`, under [tool.grpo-course] in pyproject.toml.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COLAB = "https://colab.research.google.com/"
BADGE = f"[![Open in Colab]({COLAB}assets/colab-badge.svg)]"
BADGE_LINK = re.escape(BADGE) + r"\([^)]*\)"


def badge(repository: str, notebook: str) -> str:
    """With no repository, the badge opens Colab's own dialogue, which takes an uploaded notebook."""
    return f"{BADGE}({COLAB}{f'github/{repository}/blob/main/notebooks/{notebook}' if repository else ''})"


def set_repository(repository: str, root: Path = ROOT) -> None:
    readme = (root / "README.md").read_text(encoding="utf-8")
    settings = (root / "pyproject.toml").read_text(encoding="utf-8")
    texts = {
        root / "pyproject.toml": re.sub(r'(?m)^repository = ".*"', f'repository = "{repository}"', settings)
    }
    for notebook in (root / "notebooks").glob("*.ipynb"):
        link = badge(repository, notebook.name)
        text = re.sub(BADGE_LINK, link, notebook.read_text(encoding="utf-8"))
        texts[notebook] = re.sub(r'REPOSITORY = \\"[^\\]*\\"', rf'REPOSITORY = \\"{repository}\\"', text)
        readme = re.sub(
            rf"(\(notebooks/{re.escape(notebook.name)}\).*?){BADGE_LINK}", rf"\g<1>{link}", readme
        )
    for path, text in (texts | {root / "README.md": readme}).items():
        path.write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    if len(sys.argv) != 2 or not re.fullmatch(r"([A-Za-z0-9-]+/[\w.-]+)?", sys.argv[1]):
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    set_repository(sys.argv[1])
