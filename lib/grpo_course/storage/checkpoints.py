"""A stage's progress on disk. A checkpoint appears only once it is whole, and the one before it is kept."""

import os
import pickle
import shutil
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import torch

from grpo_course.engine.weights import State
from grpo_course.support.files import atomic, check_stamp, stamp

KEPT = 2


class Checkpoints:
    """The checkpoints of one stage."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, state: State) -> None:
        with atomic(self.folder / f"step-{len(state['log']):06}.pt") as file:
            try:
                torch.save(stamp("checkpoint") | state, file)
            except RuntimeError as failure:  # how torch reports a write that failed
                raise failure.__context__ or failure from None
        for old in self._files()[KEPT:]:
            old.unlink()

    def newest(self) -> State | None:
        """The newest checkpoint that is whole. A damaged one is set aside, with a warning."""
        for path in self._files():
            try:
                with zipfile.ZipFile(path) as archive:
                    if archive.testzip():  # torch.load would not notice a flipped bit
                        raise zipfile.BadZipFile("its checksum is wrong")
                state = torch.load(path, map_location="cpu", weights_only=True)
            except (
                zipfile.BadZipFile,
                pickle.UnpicklingError,
                RuntimeError,
                ValueError,
                EOFError,
            ) as failure:
                os.replace(path, path.with_suffix(".damaged"))
                warnings.warn(
                    f"{path} is damaged ({failure}). Going back to the one before it.", stacklevel=2
                )
                continue
            check_stamp(state, "checkpoint", path)
            return state
        return None

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # another stage still has some
            self.folder.parent.rmdir()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("step-*.pt"), reverse=True)
