"""A GGUF file gives the run's own replies. The tests that show that need llama.cpp on the PATH."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from grpo_course import get_profile, load_agent, load_trajectories
from grpo_course.cli import main
from grpo_course.exports.gguf import check
from grpo_course.exports.gguf.export import write_model
from grpo_course.exports.gguf.grammar import token_grammar
from grpo_course.models.tiny import tiny_model, tiny_tokenizer

gguf = pytest.importorskip("gguf")
needs_llama = pytest.mark.skipif(not shutil.which(check.PROGRAM), reason="llama.cpp is not on the PATH")
pytestmark = pytest.mark.filterwarnings("ignore:.*stock path")
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 16}
FAMILIES = {
    "llama": ("llama", {}),
    "llama-3": ("llama", {"rope_parameters": LLAMA_3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "vocab_size": 800}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def save_model(folder, family, **changes):
    """Its weights are large, so that a mistake in attention or in a bias changes what it says."""
    tokenizer = tiny_tokenizer()
    model = tiny_model(tokenizer, family, **changes)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_the_folder_has_the_template_and_the_constraint(shop_run, exported, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert exported(shop_run, "--gguf", "--out", tmp_path / "out")["checked"] == 0
    fields = gguf.GGUFReader(tmp_path / "out/model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == tiny_tokenizer().chat_template
    assert json.loads((tmp_path / "out/defaults.json").read_text())["system"].startswith("You run a shop.")
    # Ollama and a server's json_schema option would both apply a different constraint.
    assert not {"Modelfile", "reply_schema.json"} & {file.name for file in (tmp_path / "out").iterdir()}
    assert (tmp_path / "out/reply.gbnf").read_text().count("|") == 9  # between ten orders
    assert "not on the PATH" in (tmp_path / "out/README.md").read_text()


def test_a_system_prompt_cannot_break_out_of_the_modelfile(rows_run, exported, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    exported(rows_run, "--gguf", "--out", tmp_path / "out")
    text = (tmp_path / "out/Modelfile").read_text()
    assert text.count('"""') == 2 and r"Say \u0022\u0022\u0022 and \\n" in text


@needs_llama
@pytest.mark.parametrize("name", ["shop_run", "rows_run", "tools_run"])
def test_llama_cpp_gives_the_runs_replies(name, request, exported, tmp_path):
    result = exported(request.getfixturevalue(name), "--gguf", "--out", tmp_path / "out")
    assert result["same"] == result["same_prompt"] == result["checked"] >= 3, result
    assert result["by_grammar"] == (12 if name == "shop_run" else None)


@needs_llama
def test_the_folders_own_code_asks_under_the_constraint(shop_run, exported, tmp_path):
    exported(shop_run, "--gguf", "--out", tmp_path / "out", "--check=1")
    (tmp_path / "out/grpo_course.py").write_text("raise ImportError('there is no course here')")
    turn = load_trajectories(shop_run / "episodes/trained.jsonl")[0].turns[0]
    with check.serving(tmp_path / "out/model.gguf", 512) as server:
        command = [sys.executable, tmp_path / "out/ask.py", turn.prompt, "--server", server.address]
        assert subprocess.check_output(command, encoding="utf-8").strip() == turn.reply


@needs_llama
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_computes_what_transformers_does(name, tmp_path):
    family, changes = FAMILIES[name]
    folder = save_model(tmp_path / "base", family, **changes)
    agent = load_agent(get_profile("dry", model=folder, full_finetuning=True, shared_prefixes=False))
    write_model(tmp_path / "model.gguf", agent.model, agent)
    messages = [{"role": "user", "content": "It's 21.5°C in zone 1234,\n\n  and the price is $0.30."}]
    prompt = agent.encode(messages)
    logps = agent.model(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    note = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 9}}, "required": ["a"]}
    rule = agent.vocabulary.constraint(note | {"additionalProperties": False})
    with check.serving(tmp_path / "model.gguf", 512) as server:
        assert server.encode(messages) == prompt
        first = server.post("/completion", prompt=prompt, n_predict=1, n_probs=5, logit_bias=[["a", 99]])
        held = server.constrained(prompt, 20, rule)
    top = first["completion_probabilities"][0]["top_logprobs"]
    assert len(top) == 5
    assert [own["logprob"] for own in top] == pytest.approx(
        [logps[own["id"]].item() for own in top], abs=0.01
    )
    assert held == agent.engine.generate([prompt], 20, 0, agent.stop, constraints=[rule])[0][:-1]
    assert "a" in json.loads(agent.tokenizer.decode(held)) and token_grammar(rule) is None


def test_another_family_is_refused_with_the_way_out(make_run, tmp_path, capsys):
    run = make_run("mistral", "shop.py:StockEnv", "--model", save_model(tmp_path / "base", "mistral"))
    assert main(["export", str(run), "--gguf", "--out", str(tmp_path / "out")]) == 2
    said = capsys.readouterr().err
    assert "it is a mistral" in said and "--merged" in said
    assert not list(tmp_path.glob("out*"))
