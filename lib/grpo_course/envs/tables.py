"""Read rows of prompts from a spreadsheet, from JSON, or from anything that `datasets` loads."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from grpo_course.envs.spreadsheets import Records, convert_number_columns, parse_csv, read_workbook
from grpo_course.support.errors import CourseError
from grpo_course.support.files import EncodingError, parse_records, read_text

MAX_ROWS = 500_000
MAX_CELLS = 20_000_000
CSV_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
FILE_OPTIONS = dict.fromkeys(CSV_SUFFIXES + JSON_SUFFIXES, "encoding") | {".xlsx": "sheet", ".parquet": None}
UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers")
SPLIT_NAMES = {"train": ("train",), "validation": ("val", "dev", "eval"), "test": ("test",)}


def is_table(name: str) -> bool:
    return _get_suffix(name) in (*FILE_OPTIONS, *UNSUPPORTED_SUFFIXES)


def _get_suffix(path: str | Path) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def read_splits(source: Any, prompt_column: str, **options: Any) -> dict[str, Records]:
    """Return the rows of each split of `source`. A source without splits is all `train`.

    `options` are `encoding` for a text file, `sheet` for a workbook, or arguments of `datasets.load_dataset`.
    """
    if isinstance(source, str | Path):
        if is_table(str(source)):
            return {"train": _read_file(source, prompt_column, options)}
        source = _load_dataset(str(source), options)
    if not isinstance(source, Mapping):
        return {"train": _list_rows(source, "")}
    if len(source) == 1:
        return {"train": _list_rows(next(iter(source.values())), "")}
    found = {}
    for split, starts in SPLIT_NAMES.items():
        names = [split] if split in source else [name for name in source if name.lower().startswith(starts)]
        if len(names) > 1 or (split == "train" and not names):
            raise CourseError(
                f"Can't tell which is the {split} split among {', '.join(source)}. "
                "Choose one to be split three ways, with --env-arg split=NAME."
            )
        if names:
            found[split] = _list_rows(source[names[0]], f"{names[0]}, ")
    return found


def _read_file(path: str | Path, prompt_column: str, options: Mapping[str, Any]) -> Records:
    suffix = _get_suffix(path)
    if suffix in UNSUPPORTED_SUFFIXES:
        raise CourseError(f"Save {path} as .xlsx, or as CSV in UTF-8.")
    option_name = FILE_OPTIONS[suffix]
    if unknown := options.keys() - {option_name}:
        hint = f" Its only option is {option_name}." if option_name else ""
        raise CourseError(f"A {suffix} file of prompts takes no --env-arg {min(unknown)}.{hint}")
    option = next(map(str, options.values()), None)
    if suffix == ".parquet":
        return _list_rows(_load_dataset(str(path), {}), "")
    if suffix == ".xlsx":
        with closing(read_workbook(path, prompt_column, option)) as reader:
            records = _collect_records(reader, path)
    else:
        try:
            text = read_text(path, encoding=option)
        except EncodingError as failure:
            raise CourseError(f"{failure} Or name its code page, as in --env-arg encoding=cp1252.") from None
        if suffix in JSON_SUFFIXES:
            return _collect_records(parse_records(text, path), path)
        records = _collect_records(parse_csv(text, path, prompt_column, suffix == ".csv"), path)
    location, last_row = records[-1]
    if str(next(iter(last_row.values()))).casefold().rstrip(":") in ("total", "grand total"):
        warnings.warn(f"{location} is read as a prompt. If it is a row of totals, delete it.", stacklevel=2)
    convert_number_columns(records, prompt_column)
    return records


def _collect_records(records: Iterable[tuple[str, dict[str, Any]]], path: str | Path) -> Records:
    """Consume a lazy reader, and stop it at the first row that exceeds a limit."""
    collected = []
    cell_count = 0
    for record in records:
        collected.append(record)
        cell_count += len(record[1])
        _check_size(path, len(collected), cell_count)
    if not collected:
        raise CourseError(f"{path} holds 0 prompts, and must hold from 1 to {MAX_ROWS:,}.")
    return collected


def _check_size(path: str | Path, row_count: int, cell_count: int) -> None:
    if row_count > MAX_ROWS or cell_count > MAX_CELLS:
        limit = f"{MAX_ROWS:,} rows" if row_count > MAX_ROWS else f"{MAX_CELLS:,} cells"
        raise CourseError(f"{path} is over the limit of {limit}. Use a subset of it.")


def _load_dataset(name: str, options: Mapping[str, Any]) -> Any:
    import datasets
    from pyarrow import parquet

    try:
        if name.lower().endswith(".parquet"):
            if Path(name).is_file():  # `datasets` also accepts a glob pattern or a URL
                metadata = parquet.read_metadata(name)
                _check_size(name, metadata.num_rows, metadata.num_rows * metadata.num_columns)
            return datasets.Dataset.from_parquet(name)
        if any((Path(name) / file).is_file() for file in ("dataset_dict.json", "state.json")):
            return datasets.load_from_disk(name)
        return datasets.load_dataset(name, **options)
    except CourseError:
        raise
    except Exception as failure:  # the Hub, the network and the file readers each raise their own types
        cause = " ".join(str(failure.__cause__ or failure).split())[:300]
        raise CourseError(f"Can't load the dataset {name}: {cause}") from failure


def _list_rows(rows: Any, location_prefix: str) -> Records:
    if not hasattr(rows, "__len__") or len(rows) > MAX_ROWS:
        raise CourseError(
            f"A split may have {MAX_ROWS:,} rows, and can't be streamed. "
            "Take a part, as with --env-arg 'split=train[:10000]'."
        )
    return [(f"{location_prefix}row {number}", dict(row)) for number, row in enumerate(rows, 1)]
