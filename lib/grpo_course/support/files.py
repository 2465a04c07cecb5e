"""Read and write the course's files: writes are all or nothing, and every format carries its version."""

import codecs
import gzip
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import TypeAdapter, ValidationError

from grpo_course.support import json_text
from grpo_course.support.errors import CourseError

VERSIONS = {"trajectory": 1, "report": 1, "run": 2, "checkpoint": 2, "states": 1, "play": 1, "replies": 1}


def stamp(kind: str) -> dict[str, Any]:
    return {"format": f"grpo-course/{kind}", "version": VERSIONS[kind]}


def check_stamp(record: Any, kind: str, where: object) -> None:
    if not isinstance(record, dict) or record.get("format") != f"grpo-course/{kind}":
        raise CourseError(
            f'{where} is not a {kind}: it should be an object with "format": "grpo-course/{kind}".'
        )
    if record.get("version") not in [form(n + 1) for n in range(VERSIONS[kind]) for form in (int, str)]:
        raise CourseError(
            f"{where} has {kind} format version {record.get('version')!r}, and this release reads "
            f"up to version {VERSIONS[kind]}. Update the course."
        )


def check_keys(record: dict[str, Any], names: Iterable[str], where: object) -> None:
    """Refuse a key that is one of `names` but for its case or spacing: it would be passed over unread."""

    def bare(key: str) -> str:
        return "".join(filter(str.isalnum, key)).casefold()

    if absent := {bare(name): name for name in names if name not in record}:
        for key in record:
            if name := absent.get(bare(key)):
                raise CourseError(
                    f'{where}: the key {json.dumps(key)} should be "{name}". Letter case and spacing matter.'
                )


def validate(adapter: TypeAdapter[Any], record: Any, where: object) -> Any:
    """Check a record's fields, and name the first that is wrong."""
    try:
        return adapter.validate_python(record)
    except ValidationError as failure:
        error = failure.errors()[0]
    if error["type"] == "missing" and isinstance(error["input"], dict):
        check_keys(error["input"], [str(error["loc"][-1])], where)
    scalar = isinstance(error["input"], str | int | float | None)
    found = f" It is {json.dumps(error['input']):.40}." if scalar else ""
    raise CourseError(f"{where}: {'.'.join(map(str, error['loc']))}: {error['msg'].lower()}.{found}")


STAGING_PREFIX = "grpo-course-"


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds."""
    path = Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The name is unique, so the cleanup deletes only what this call created.
        with tempfile.TemporaryDirectory(".partial", STAGING_PREFIX, path.parent) as staging_directory:
            partial = Path(staging_directory, f"{path.name}.partial")
            yield partial
            for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            os.replace(partial, path)
    except OSError as failure:
        cause = failure.strerror or failure
        raise CourseError(f"Can't write {path}: {cause}. What was saved before is whole.") from failure


@contextmanager
def atomic(path: str | Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as partial, partial.open("wb") as file:
        yield file


def write_text(path: str | Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def write_json(path: str | Path, record: Any) -> None:
    write_text(path, json.dumps(record, indent=1, allow_nan=False) + "\n")


MAX_MEGABYTES = 256  # of an input file, after decompression
GZIP_MAGIC = b"\x1f\x8b"
_FORMAT_STAMP = re.compile(rb'\{\s*"format": "grpo-course/')


class EncodingError(CourseError):
    """A file's bytes are invalid in the encoding that it was read with."""


def _read_bytes(path: str | Path, megabytes: int) -> bytes:
    """Read and decompress at most `megabytes`. A file that this library wrote has no size limit."""
    byte_limit = megabytes * 1_000_000
    with Path(path).open("rb") as file:
        header = file.peek()
        if _FORMAT_STAMP.match(header):
            return file.read()
        stream = gzip.GzipFile(fileobj=file) if header.startswith(GZIP_MAGIC) else file
        if os.fstat(file.fileno()).st_size <= byte_limit:
            data = stream.read(byte_limit + 1)
            if len(data) <= byte_limit:
                return data
    raise CourseError(f"{path} is over the limit of {megabytes} MB.")


def read_text(path: str | Path, megabytes: int = MAX_MEGABYTES, encoding: str | None = None) -> str:
    """Read a text file, which may be gzipped, and normalize its line endings.

    The default `encoding` is UTF-8, or UTF-16 after its byte-order mark, as PowerShell writes it.
    """
    try:
        data = _read_bytes(path, megabytes)
    except (EOFError, gzip.BadGzipFile, zlib.error) as failure:
        raise CourseError(f"{path} is a corrupt or truncated gzip file: {failure}.") from None
    except OSError as failure:
        raise CourseError(f"Can't read {path}: {failure.strerror}.") from None
    encoding = encoding or ("UTF-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "UTF-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise CourseError(
            f"Unknown encoding {encoding!r}. Use a Python codec name, such as cp1252."
        ) from None
    except UnicodeDecodeError as failure:
        raise EncodingError(
            f"{path} is not {encoding} text (byte {failure.start}). Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_values(path: str | Path, megabytes: int = MAX_MEGABYTES) -> list[tuple[int, Any]]:
    """Every JSON value in a file, with the line that it starts on."""
    return [(line, value) for line, _, value in json_text.parse_values(read_text(path, megabytes), path)]


def parse_records(text: str, path: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location and the value of each object in JSON Lines or a JSON list, one at a time."""
    for line, item_number, record in json_text.parse_values(text, path, flatten_lists=True):
        location = f"{path}, line {line}" + (f", item {item_number}" if item_number else "")
        if not isinstance(record, dict):
            raise CourseError(f"{location} should be a JSON object, not {json.dumps(record)[:40]}.")
        json_text.check_characters(record, location)
        yield location, record


def read_records(path: str | Path, what: str) -> list[tuple[str, dict[str, Any]]]:
    """Return all of `parse_records` for a file. `what` names the records in the error for an empty one."""
    if not (records := list(parse_records(read_text(path), path))):
        raise CourseError(f"{path} holds no {what}.")
    return records


def read_json(path: str | Path, kind: str) -> dict[str, Any]:
    values = read_values(path)
    if len(values) != 1:
        raise CourseError(f"{path} should hold one JSON object, and holds {len(values)}.")
    if isinstance(values[0][1], dict):
        check_keys(values[0][1], stamp(kind), path)
    check_stamp(values[0][1], kind, path)
    return values[0][1]


def check_picture(flag: str, file: str | Path | None) -> None:
    """Refuse now a file that a figure could not be saved to once the work is done."""
    if file and not (Path(file).parent.is_dir() and Path(file).suffix.lower() in (".png", ".svg", ".pdf")):
        raise CourseError(f"{flag} needs a .png, .svg or .pdf file in a folder that exists, not {file}.")
