"""Write the GGUF folder: the file, its Modelfile or its constraint, and code that asks it."""

from pathlib import Path
from typing import Any

from grpo_course.core.agent import Agent
from grpo_course.engine import constraints
from grpo_course.exports.copies import standalone
from grpo_course.exports.finished import FinishedRun, check_new, stage_directory, whole_model
from grpo_course.exports.gguf import ask, vocabulary, weights
from grpo_course.exports.gguf.check import Check, compare
from grpo_course.exports.gguf.grammar import token_grammar
from grpo_course.exports.gguf.modelfile import get_template_defaults, modelfile
from grpo_course.exports.gguf.readme import make_readme
from grpo_course.exports.prompt_format import read_prompt_format
from grpo_course.exports.public_report import make_public_report
from grpo_course.exports.questions import CHECKED_TURNS, first_questions, get_reply_token_limit
from grpo_course.support.extras import require
from grpo_course.support.files import write_json, write_text

FILE = "model.gguf"
CONTEXT = 4096  # for Ollama, which sets memory aside for all of it


def export_gguf(run_folder: str | Path, out: str | Path, check: int = CHECKED_TURNS) -> Check:
    require("gguf", "gguf")
    out = Path(out)
    check_new(out)
    run = FinishedRun(run_folder)
    agent = run.load_agent()
    weights.check_model(agent.model.config)
    vocabulary.splitter(agent.tokenizer)
    questions = first_questions(run, agent, check)
    prompt_format = read_prompt_format(run)
    schema = prompt_format.schema
    grammar = None if schema is None else token_grammar(agent.vocabulary.constraint(schema))
    reply_tokens = get_reply_token_limit(agent, questions)
    # The schema gets no file of its own: a server that is given it applies a different constraint.
    defaults = {
        "system": prompt_format.system,
        "tools": prompt_format.tools,
        "constrained": prompt_format.is_constrained,
        "schema": schema,
        "reply_tokens": reply_tokens,
        "ends": sorted(agent.stop),
    }

    with stage_directory(out) as folder:
        folder.mkdir()
        if prompt_format.is_constrained:
            template_prefix = ""
            write_text(folder / "constraints.py", standalone(constraints))
            agent.tokenizer.save_pretrained(folder / "tokenizer")
        else:
            template_prefix = get_template_defaults(prompt_format)
            context = min(CONTEXT, agent.model.config.max_position_embeddings)
            write_text(
                folder / "Modelfile", modelfile(agent.tokenizer, FILE, prompt_format, reply_tokens, context)
            )
        write_model(folder / FILE, whole_model(agent), agent, template_prefix)
        write_text(folder / "ask.py", standalone(ask))
        write_json(folder / "defaults.json", defaults)
        write_json(folder / "report.json", make_public_report(run.report))
        if grammar:
            write_text(folder / "reply.gbnf", grammar)
        write_text(folder / "README.md", make_readme(None, prompt_format, bool(grammar)))
    # The folder is whole by now, so that a llama.cpp that fails costs nothing but the check.
    checked = compare(out / FILE, agent, questions, grammar)
    write_text(out / "README.md", make_readme(checked, prompt_format, bool(grammar)))
    return checked


def write_model(file: Path, model: Any, agent: Agent, template_prefix: str = "") -> None:
    writer = require("gguf", "gguf").GGUFWriter(file, model.config.model_type)
    try:
        writer.add_name(Path(agent.profile.model).name)
        weights.add_model(writer, model)
        vocabulary.add_vocabulary(writer, agent.tokenizer, model.config.vocab_size, agent.stop)
        writer.add_chat_template(template_prefix + agent.tokenizer.get_chat_template())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
