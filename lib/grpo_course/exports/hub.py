"""Upload an export to the Hugging Face Hub."""

import shlex
from pathlib import Path

from huggingface_hub import HfApi

from grpo_course.support.errors import CourseError


def push_export(directory: str | Path, repository: str, allow_public: bool = False) -> str:
    """Upload `directory`, and return the repository's URL. A new repository is private."""
    try:
        api = HfApi()
        url = api.create_repo(repository, private=True, exist_ok=True)
        # `private=True` has no effect on a repository that already exists.
        if allow_public or api.repo_info(url.repo_id).private:
            api.upload_folder(repo_id=url.repo_id, folder_path=directory)
            return str(url)
    except Exception as failure:  # the Hub and the network each raise their own types
        cause = str(failure).strip().partition("\n")[0]
        raise CourseError(
            f"Can't upload to {repository} ({cause}). The export is complete in {directory}. "
            "Sign in with `hf auth login`, then export again with a new --out."
        ) from failure
    command = shlex.join(["hf", "upload", repository, str(directory)])
    raise CourseError(
        f"{repository} is a public repository, so nothing was uploaded. The export is complete in "
        f"{directory}. To publish it, run `{command}`, or export with --allow-public."
    )
