"""The folder beside a script: its rows, the user's own code, and whatever else it reads."""

import builtins
import keyword
import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from grpo_course.exports.copies import imported_names, neighbours, standalone
from grpo_course.support.errors import CourseError

NEIGHBOURS = "neighbours"  # a folder for what the user's files import


@dataclass(frozen=True)
class Expression:
    """Python source that a template emits as code. It must contain no user text."""

    source: str

    def __repr__(self) -> str:
        return self.source


def identifier(text: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", text, flags=re.ASCII)
    return f"{name}_" if keyword.iskeyword(name) else name


class Files:
    """It only notes what to write, so that a refusal leaves nothing behind. The folder is also a package."""

    def __init__(self, script: Path, taken: Collection[str]) -> None:
        self.name = f"{identifier(script.stem)}_files"
        self.imports: dict[str, list[str]] = {}  # by module
        self.has_neighbours = False
        self.need_the_course = False
        self._contents: dict[str, bytes] = {}
        self._folders: dict[str, Callable[[Path], object]] = {}
        self._names = {*taken, *dir(builtins)}
        self._known: dict[tuple[str, str], str] = {}

    def __bool__(self) -> bool:
        return bool(self._contents or self._folders)

    def add_text(self, name: str, text: str) -> None:
        self._contents[name] = text.encode()

    def add_folder(self, name: str, write: Callable[[Path], object]) -> None:
        self._folders[name] = write

    def copy_folder(self, name: str, folder: Path) -> None:
        self.add_folder(name, lambda place: shutil.copytree(folder, place))

    def new_name(self, wanted: str) -> str:
        """One that neither the script nor an earlier import uses."""
        while wanted in self._names:
            wanted = f"my_{wanted}"
        self._names.add(wanted)
        return wanted

    def import_ours(self, module: ModuleType, name: str) -> str:
        stem = module.__name__.rpartition(".")[2]
        return self._import(stem, standalone(module).encode(), name)

    def import_theirs(self, address: str) -> str:
        """Copy the file of `FILE.py:NAME` as it is, and return what the script calls that object."""
        path, _, name = address.rpartition(":")
        file = Path(path)
        if not (name.isidentifier() and file.is_file()):
            raise CourseError(f"Can't find {address}. Export from the folder that the run was started in.")
        near = neighbours(file)
        for each in near:
            place = f"{NEIGHBOURS}/{each.relative_to(file.parent).as_posix()}"
            if self._contents.setdefault(place, each.read_bytes()) != each.read_bytes():
                raise CourseError(f"Two of the run's files import different modules named {each.name}.")
        self.has_neighbours |= bool(near)
        self.need_the_course |= any("grpo_course" in imported_names(each) for each in (file, *near))
        return self._import(identifier(file.stem), file.read_bytes(), name)

    def _import(self, module: str, code: bytes, name: str) -> str:
        while self._contents.setdefault(f"{module}.py", code) != code:  # another file has that name
            module += "_"
        if (module, name) not in self._known:
            own = self._known[module, name] = self.new_name(name)
            self.imports.setdefault(module, []).append(name if own == name else f"{name} as {own}")
        return self._known[module, name]

    def write(self, folder: Path) -> None:
        folder.mkdir()
        for name, data in self._contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        for name, write in self._folders.items():
            write(folder / name)
