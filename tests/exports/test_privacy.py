"""An export contains no user data, deletes no user file, and is published only on request."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from grpo_course import load_report, verdict_text
from grpo_course.cli import main
from grpo_course.exports import hub
from grpo_course.exports.public_report import make_public_report

FORMATS = {"adapter": [], "merged": ["--merged"], "gguf": ["--gguf"]}
CASE_ENVIRONMENT = """
import grpo_course as course


class Pick(course.Action):
    name: str


class Cases(course.Env):
    action_schema = Pick

    def __init__(self, task=None, customer=""):
        super().__init__(task)

    def reset(self, seed):
        self.seed, self.turn = seed, 0
        self.system_prompt = f"PRIVATE policy {seed}"
        return f"PRIVATE case {seed}"

    def reply_schema(self):  # the first 12 turns of an episode share one schema
        names = ["PRIVATE-a", "PRIVATE-b" if self.turn < 12 else "PRIVATE-c"]
        return course.narrow(super().reply_schema(), name=names)

    def step(self, reply):
        self.turn += 1
        return course.Step.of(self.parse(reply), "PRIVATE", float("-a" in reply), self.turn == 13)
"""


@pytest.fixture(scope="module")
def dataset_run(home, make_run):
    examples = [{"role": "user", "content": "PRIVATE example"}, {"role": "assistant", "content": "PRIVATE"}]
    rows = [
        {"prompt": [*examples, {"role": "user", "content": f"PRIVATE {index}"}], "answer": "PRIVATE answer"}
        | {"system": f"PRIVATE rule {index}"}
        for index in range(40)
    ]
    (home / "PRIVATE.json").write_text(json.dumps(rows))
    options = ["--score=exact", "--reply-tokens=2", "--system=Be brief.", "--force"]
    return make_run("PRIVATE-dataset", "PRIVATE.json", *options)


@pytest.fixture(scope="module")
def cases_run(home, make_run):
    (home / "cases.py").write_text(CASE_ENVIRONMENT)
    return make_run("PRIVATE-cases", "cases.py:Cases", "--env-arg=customer=PRIVATE", "--force")


@pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("run_name", ["dataset_run", "cases_run"])
def test_export_contains_no_data_or_arguments(run_name, options, request, exported, tmp_path):
    if "--gguf" in options:
        pytest.importorskip("gguf")
    run = request.getfixturevalue(run_name)
    exported(run, "--out", tmp_path / "out", "--check=1", *options)
    contents = {file.name: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert [name for name, data in contents.items() if b"PRIVATE" in data] == []
    assert b"its own system prompt" in contents["README.md"]
    assert (b"turn_schema.json" in contents["README.md"]) == (run_name == "cases_run")
    assert any(b"Be brief." in data for data in contents.values()) == (run_name == "dataset_run")
    assert load_report(tmp_path / "out")["verdict"] == load_report(run)["verdict"]


@pytest.mark.parametrize("run", sorted(Path(__file__).parents[2].glob("assets/runs/*/report.json")))
def test_public_report_keeps_verdict_text(run):
    report = load_report(run)
    for comparison in report["comparisons"].values():
        comparison["behaviour"] = []  # it quotes words from the prompts
    public_report = make_public_report(report)
    report["note"] = public_report["note"]
    assert verdict_text(public_report, advice=False) == verdict_text(report, advice=False)


@pytest.mark.parametrize("options", [["--out=model"], ["--script=model.py"]])
def test_export_keeps_unrelated_partial_paths(options, shop_run, exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [Path(f"{name}.partial", "mine.txt") for name in ("model", "model.py", "model_files")]
    for file in files:
        file.parent.mkdir()
        file.write_text("mine")
    exported(shop_run, *options)
    assert [file.read_text() for file in files] == ["mine"] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="has no file size limit")
def test_write_failure_exits_with_message_and_leaves_no_files(shop_run, tmp_path):
    pytest.importorskip("gguf")
    # The limit applies to a whole process, and would also stop pytest's own output.
    code = f"""
import resource
from grpo_course.cli import main
from grpo_course.exports.gguf import export

for limit in (1_000, 20_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for options in {list(FORMATS.values())}:
        assert main(["export", {str(shop_run)!r}, "--out=model", "--check=1", *options]) == 2
resource.setrlimit(resource.RLIMIT_FSIZE, (1_000, resource.RLIM_INFINITY))
assert main(["export", {str(shop_run)!r}, "--script=model.py"]) == 2
"""
    result = subprocess.run([sys.executable, "-B", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    assert result.stderr.count("grpo-course: Can't write") == 7 and "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def mock_hub(monkeypatch):
    state = SimpleNamespace(is_private={"me/public": False, "me/private": True}, uploads=[])

    class MockApi:
        def create_repo(self, repo_id, private, exist_ok):
            if repo_id == "no/access":
                raise ConnectionError("401 Unauthorized")
            state.is_private.setdefault(repo_id, private)
            return SimpleNamespace(repo_id=repo_id)

        def repo_info(self, repo_id):
            return SimpleNamespace(private=state.is_private[repo_id])

        def upload_folder(self, repo_id, folder_path):
            assert Path(folder_path, "README.md").exists()
            state.uploads.append((repo_id, state.is_private[repo_id]))

    monkeypatch.setattr(hub, "HfApi", MockApi)
    return state


@pytest.mark.parametrize(
    ("options", "expected_uploads", "expected_error"),
    [
        (["--push=me/new"], [("me/new", True)], None),
        (["--push=me/new", "--allow-public"], [("me/new", True)], None),
        (["--push=me/private"], [("me/private", True)], None),
        (["--push=me/public", "--allow-public"], [("me/public", False)], None),
        (["--push=me/public"], [], "is a public repository"),
        (["--push=no/access"], [], "hf auth login"),
    ],
)
def test_push_publishes_only_on_request(
    options, expected_uploads, expected_error, shop_run, mock_hub, tmp_path, capsys
):
    command = ["export", str(shop_run), "--out", str(tmp_path / "out"), "--check=1"]
    assert main([*command, *options]) == (2 if expected_error else 0)
    assert mock_hub.uploads == expected_uploads and (tmp_path / "out/README.md").exists()
    assert not expected_error or expected_error in capsys.readouterr().err
    assert main(command) == 2
    assert "already exists" in capsys.readouterr().err
