"""Every file format gives the cells that the user typed, and stops reading at its limits."""

import csv
import datetime
import gzip
import json

import openpyxl
import pytest
from datasets import Dataset
from grpo_course import CourseError, PromptsEnv, collect, load_trajectories, repeat, save_trajectories
from grpo_course.envs import spreadsheets, tables
from grpo_course.support.files import read_text

ROWS = [{"prompt": f"Caf\u00e9 {index}?", "answer": index} for index in range(40)]
CSV_TEXT = "prompt,answer\n" + "".join(f"{row['prompt']},{row['answer']}\n" for row in ROWS)
JSON_LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS)
FILES = {
    "rows.csv": CSV_TEXT.encode(),
    "rows.CSV.GZ": gzip.compress(CSV_TEXT.encode()),
    "rows.tsv.gz": gzip.compress(CSV_TEXT.replace(",", "\t").encode()),
    "rows.ndjson": JSON_LINES.encode(),
    "rows.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "rows.json": json.dumps(ROWS).encode(),
}


def read_rows(path, **options):
    return [row for _, row in tables.read_splits(path, "prompt", **options)["train"]]


def write_workbook(path, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook


@pytest.mark.parametrize("name", [*FILES, "rows.xlsx", "rows.parquet"])
def test_each_format_gives_the_same_rows_and_has_the_same_limits(name, tmp_path, monkeypatch):
    path = tmp_path / name
    if name in FILES:
        path.write_bytes(FILES[name])
    elif name.endswith(".xlsx"):
        write_workbook(path, data=[["Title"], [], ["prompt", "answer"], [], *([*r.values()] for r in ROWS)])
    else:
        Dataset.from_list(ROWS).to_parquet(path)
    assert read_rows(path) == ROWS
    monkeypatch.setattr(tables, "MAX_CELLS", 79)
    with pytest.raises(CourseError, match="limit of 79 cells"):
        read_rows(path)
    monkeypatch.setattr(tables, "MAX_ROWS", 39)
    with pytest.raises(CourseError, match="limit of 39 rows"):
        read_rows(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", f'{CSV_TEXT}"broken'), ("a.jsonl", f"{JSON_LINES}broken"), ("a.json", json.dumps(ROWS)[:-1])],
    ids=["csv", "jsonl", "json"],
)
def test_parsing_stops_at_the_row_limit(name, text, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 10)
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(CourseError, match="limit of 10 rows"):
        read_rows(tmp_path / name)


def test_the_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    (path := tmp_path / "rows.csv.gz").write_bytes(gzip.compress(bytes(1_000_001)))
    with pytest.raises(CourseError, match="limit of 1 MB"):
        read_text(path, megabytes=1)
    write_workbook(path := tmp_path / "rows.xlsx", data=[["prompt"], ["a"]])
    monkeypatch.setattr(spreadsheets, "MAX_MEGABYTES", 0.001)
    with pytest.raises(CourseError, match="MB when decompressed"):
        read_rows(path)


def test_a_file_that_the_library_wrote_has_no_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(read_text, "__defaults__", (0, None))
    trajectories = collect(PromptsEnv(ROWS, "number"), repeat("1"), range(3))
    save_trajectories(trajectories, tmp_path / "episodes.jsonl")
    assert load_trajectories(tmp_path / "episodes.jsonl") == trajectories


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("rows.csv.gz", FILES["rows.CSV.GZ"][:-20], "truncated gzip"),
        ("rows.xlsx", CSV_TEXT.encode(), r"as an \.xlsx workbook"),
        ("rows.xls", b"", r"as \.xlsx, or as CSV"),
        ("rows.json", b'[{"prompt": "a"} {"prompt": "b"}]', "Expecting ','"),
        ("rows.tsv", b'prompt\n"Call me\nb\n5"\n', "line 4 ends a quote"),
        ("rows.tsv", b'prompt\tanswer\n5" wide\t1\n"two\nlines"\t2\n', "line 3 has an unmatched quote"),
    ],
    ids=range(6),
)
def test_an_unreadable_file_is_rejected_with_its_cause(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CourseError, match=cause):
        read_rows(tmp_path / name)


def test_a_code_fence_is_skipped_and_a_total_row_is_named(tmp_path):
    (path := tmp_path / "rows.csv").write_text(f"```csv\n{CSV_TEXT}```\n", encoding="utf-8")
    assert read_rows(path) == ROWS
    path.write_text(f"{CSV_TEXT}Total,780\n", encoding="utf-8")
    with pytest.warns(UserWarning, match="line 42 .* row of totals"):
        read_rows(path)


def test_a_code_page_is_used_only_when_named(tmp_path):
    (path := tmp_path / "rows.csv").write_text(CSV_TEXT, encoding="cp1252")
    assert read_rows(path, encoding="cp1252") == ROWS
    with pytest.raises(CourseError, match="--env-arg encoding=cp1252"):
        read_rows(path)
    with pytest.raises(CourseError, match="Unknown encoding 'ansi-x'"):
        read_rows(path, encoding="ansi-x")
    with pytest.raises(CourseError, match="Its only option is encoding"):
        read_rows(path, split="train")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3.10", "3.9"], ["3.10", "3.9"]),
        (["007", "8"], ["007", "8"]),
        (["0.12345678901234567890", "-0"], ["0.12345678901234567890", "-0"]),
        (["3.5", "-8", ""], [3.5, -8, None]),
    ],
)
def test_a_column_becomes_numbers_only_if_no_text_changes(cells, expected, tmp_path):
    (path := tmp_path / "rows.csv").write_text("prompt,answer\n" + "".join(f"a,{cell}\n" for cell in cells))
    assert [row["answer"] for row in read_rows(path)] == expected


@pytest.mark.parametrize(
    "prompts",
    [['"Call me Ishmael', "b", 'Convert 5"'], ['"Hamlet" is by whom?', "b"], ['"Open', "b"], ['"a"', '5" b']],
)
def test_quotes_in_an_unquoted_tsv_are_text(prompts, tmp_path):
    (path := tmp_path / "rows.tsv").write_text("prompt\tanswer\n" + "".join(f"{p}\t1\n" for p in prompts))
    assert [row["prompt"] for row in read_rows(path)] == prompts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_quoted_tsv_keeps_its_multiline_cells(quoting, tmp_path):
    rows = [['Say "a"', "one\ntwo"], ["def f():\n\tx\n\ty\n\tz", '5"']]
    with (path := tmp_path / "rows.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=quoting).writerows([["prompt", "answer"], *rows])
    assert [[*row.values()] for row in read_rows(path)] == rows


def test_a_workbook_cell_is_the_text_that_was_typed(tmp_path):
    cases = [(3.1, "0.00", "3.10"), (3.125, "0.00", "3.125"), (7, "000", "007"), (-0.125, "0%", "-12.5%")]
    cases += [(0.1 + 0.2, "General", "0.3"), (1234.5, "#,##0.00", "1234.5"), (True, "General", "TRUE")]
    cases += [(datetime.date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"), ("3.10", "@", "3.10")]
    path = tmp_path / "rows.xlsx"
    workbook = write_workbook(path, data=[["prompt", "answer"], *([1, value] for value, _, _ in cases)])
    for cell, (_, number_format, _) in zip(workbook["data"]["B"][1:], cases, strict=True):
        cell.number_format = number_format
    workbook.save(path)
    assert read_rows(path) == [{"prompt": "1", "answer": expected} for _, _, expected in cases]


def test_one_of_several_sheets_must_be_named(tmp_path):
    write_workbook(path := tmp_path / "rows.xlsx", old=[["prompt"], ["a"]], new=[["prompt"], ["b"]])
    assert read_rows(path, sheet="new") == [{"prompt": "b"}]
    with pytest.raises(CourseError, match=r"'old', 'new'.*sheet=NAME"):
        read_rows(path)
