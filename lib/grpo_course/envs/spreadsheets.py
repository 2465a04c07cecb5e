"""Lazy readers for CSV, TSV and .xlsx files. Each yields a row's location and its cells as text."""

import csv
import datetime
import json
import re
import warnings
import zipfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from grpo_course.support.errors import CourseError
from grpo_course.support.files import MAX_MEGABYTES

Record = tuple[str, dict[str, Any]]  # the location, for error messages, and the row
Records = list[Record]
MAX_CELLS_PER_LINE = 1_000_000
MAX_TITLE_ROWS = 1000  # above a worksheet's header
_LINE = re.compile(r".*\n|.+")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|CALC!)")
_FIXED_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")
_TSV_CELL = re.compile(r'(?: *+"(?:[^"]++|"")*+"|[^"\t\n]*+)(?:\t|(\n|\Z))')


def parse_csv(text: str, path: str | Path, prompt_column: str, is_csv: bool) -> Iterator[Record]:
    """The header is the first line that names `prompt_column`, and the delimiter is next to that name."""
    pattern = rf'(?:^|([,;\t|])) *"?{re.escape(prompt_column)}"? *(?:([,;\t|])|$)'
    if not (header := re.search(pattern, text, re.IGNORECASE | re.MULTILINE)):
        raise CourseError(
            f"{path} has no column {prompt_column!r}; it begins {text.lstrip()[:60]!r}. "
            "Name the column with --prompt-column."
        )
    start = text.rfind("\n", 0, header.start()) + 1
    title_line_count = text.count("\n", 0, start)
    delimiter = header[1] or header[2] or "\t"  # with one column, commas belong to the prompts
    is_tsv = delimiter == "\t" and bool(header[1] or header[2] or not is_csv)
    is_quoted = not is_tsv or '"' in header[0] or _uses_csv_quoting(text, start)
    reader = csv.reader(
        _split_lines(text, start, delimiter),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
    )

    def read_cells() -> Iterator[tuple[str, list[str]]]:
        column_count = 0
        for cells in reader:
            if not cells:
                continue
            location = f"{path}, line {title_line_count + reader.line_num}"
            column_count = column_count or len(cells)
            if not is_quoted and len(cells) < column_count and "".join(cells).count('"') % 2:
                raise CourseError(
                    f"{location} has an unmatched quote and too few cells. Check its quotes: a cell can span "
                    "lines only if every cell that contains a quote is quoted, with that quote doubled."
                )
            if is_tsv and column_count == 1 and "\n" in cells[0]:
                raise CourseError(
                    f"{location} ends a quote that began on an earlier line. Remove the quotes if these are "
                    "separate prompts, or name the file .csv if they are one."
                )
            if delimiter == ";" and (cell := _find_cell(cells, _DECIMAL_COMMA)):
                raise CourseError(
                    f"{location}: {cell} could be a decimal or thousands. Save numbers as 1234.5."
                )
            yield location, cells

    try:
        yield from _build_records(read_cells(), f" Quote any cell that holds {delimiter!r}.")
    except csv.Error as failure:
        line_number = title_line_count + reader.line_num
        raise CourseError(f"{path}, line {line_number}: {failure}. Check its quotes.") from None


def _split_lines(text: str, start: int, delimiter: str) -> Iterator[str]:
    for line in _LINE.finditer(text, start):
        if line[0].count(delimiter) >= MAX_CELLS_PER_LINE:
            raise csv.Error(f"the next line is over the limit of {MAX_CELLS_PER_LINE:,} cells")
        yield line[0]


def _uses_csv_quoting(text: str, start: int) -> bool:
    """Return whether the quotes in a TSV, from the offset `start`, are CSV syntax and not literal text.

    Excel and pandas quote a TSV as they do a CSV, and most other programs never quote it. The quotes are
    literal if one breaks CSV's rules, or if a pair would merge lines that are each a complete row.
    """
    tab_count = text[start : text.find("\n", start)].count("\t")
    while (quote_offset := text.find('"', start)) >= 0:
        start = end = max(start, text.rfind("\n", start, quote_offset) + 1)
        while (cell := _TSV_CELL.match(text, end)) and cell[1] is None:
            end = cell.end()
        if not cell:
            return False
        lines = (line[0] for line in _LINE.finditer(text, start, cell.end()))
        if tab_count and sum(line.count("\t") == tab_count and line[0] != "\t" for line in lines) > 1:
            return False
        start = cell.end()
    return True


def read_workbook(path: str | Path, prompt_column: str, sheet_name: str | None) -> Generator[Record]:
    """Read the worksheet `sheet_name`, or the only visible one whose header names `prompt_column`."""
    import openpyxl

    try:
        with Path(path).open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_MEGABYTES * 1e6:
                raise CourseError(f"{path} is over the limit of {MAX_MEGABYTES} MB when decompressed.")
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                sheet, header_row = _find_header(workbook, path, prompt_column, sheet_name)
                rows = (
                    (f"{path}, sheet {sheet.title!r}, row {number}", list(map(_format_cell, cells)))
                    for number, cells in enumerate(sheet.iter_rows(min_row=header_row), header_row)
                )
                yield from _build_records(rows, " Give that column a name.")
    except CourseError:
        raise
    except (
        Exception
    ) as failure:  # the file system, zipfile, the XML parser and openpyxl each have their types
        raise CourseError(f"Can't read {path} as an .xlsx workbook: {failure}.") from failure


def _find_header(
    workbook: Any, path: str | Path, prompt_column: str, sheet_name: str | None
) -> tuple[Any, int]:
    """Return the worksheet to read, and its header's row number."""
    headers = []
    for sheet in workbook.worksheets:
        if sheet.title == sheet_name if sheet_name else sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some writers record a wrong range, which would drop rows
            for number, values in enumerate(islice(sheet.values, MAX_TITLE_ROWS), 1):
                if prompt_column.casefold() in (str(value).strip().casefold() for value in values):
                    headers.append((sheet, number))
                    break
    if len(headers) > 1:
        titles = ", ".join(repr(sheet.title) for sheet, _ in headers)
        raise CourseError(f"{path} has prompts in the sheets {titles}. Choose one with --env-arg sheet=NAME.")
    if not headers:
        searched = f"a sheet named {sheet_name!r}" if sheet_name else "any visible sheet"
        raise CourseError(
            f"{path} has no column {prompt_column!r} in {searched}. "
            f"Its sheets are: {', '.join(workbook.sheetnames)}. Name the column with --prompt-column."
        )
    return headers[0]


def _format_cell(cell: Any) -> str:
    """Return a cell as it was typed. Formats such as 0.00, 000 and 0% add digits, but never round."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    match = _FIXED_FORMAT.fullmatch(cell.number_format)
    integer_zeros, decimal_zeros, percent = match.groups("") if match else ("", "", "")
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel's precision
    integer, _, decimals = format(abs(number).scaleb(2 if percent else 0), "f").partition(".")
    text = f"{integer.zfill(len(integer_zeros))}.{decimals.ljust(len(decimal_zeros), '0')}"
    return f"{'-' if number < 0 else ''}{text.removesuffix('.')}{percent}"


def _find_cell(cells: Iterable[str], pattern: re.Pattern[str]) -> str | None:
    return next((cell for cell in map(str.strip, cells) if pattern.fullmatch(cell)), None)


def _build_records(rows: Iterator[tuple[str, list[str]]], extra_cell_hint: str) -> Iterator[Record]:
    """Key each non-empty row by the names in the first row. An empty cell is None."""
    location, header = next(rows)
    columns = [(index, name.strip()) for index, name in enumerate(header) if name.strip()]
    if len({name.casefold() for _, name in columns}) < len(columns):
        raise CourseError(f"{location}: two columns share a name, among {', '.join(header)}.")
    for location, cells in rows:
        if "".join(cells).strip() in ("", "```"):  # an opening Markdown fence is skipped as a title
            continue
        if "".join(cells[len(header) :]).strip():
            raise CourseError(f"{location} has more cells than the header.{extra_cell_hint}")
        if cell := _find_cell(cells, _SPREADSHEET_ERROR):
            raise CourseError(f"{location}: {cell} is a spreadsheet's error. Correct that cell, or empty it.")
        row = {name: cells[index].strip() or None if index < len(cells) else None for index, name in columns}
        yield location, row


def convert_number_columns(records: Records, prompt_column: str) -> None:
    """Convert a column to numbers if `str` restores every cell's text, so "3.10" and "007" stay text."""
    rows = [row for _, row in records]
    for name in rows[0]:
        cells = filter(None, (row[name] for row in rows))
        if name.casefold() not in (prompt_column.casefold(), "system") and all(
            _NUMBER.fullmatch(cell) and str(json.loads(cell)) == cell for cell in cells
        ):
            for row in rows:
                row[name] = row[name] and json.loads(row[name])
