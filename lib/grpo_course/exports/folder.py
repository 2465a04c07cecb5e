"""Write a run's model so that it loads without this course: an adapter or a merged model, with its card."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from grpo_course.core.agent import Agent
from grpo_course.engine import chat_templates, constraints
from grpo_course.exports.copies import standalone
from grpo_course.exports.finished import FinishedRun, check_new, stage_directory, whole_model
from grpo_course.exports.model_card import model_card
from grpo_course.exports.prompt_format import read_prompt_format
from grpo_course.exports.public_report import make_public_report
from grpo_course.exports.questions import (
    CHECKED_TURNS,
    Question,
    first_questions,
    get_reply_token_limit,
    reply_room,
)
from grpo_course.models.loading import load_base
from grpo_course.support.files import write_json, write_text


@dataclass(frozen=True)
class Agreement:
    same: int
    checked: int

    def __str__(self) -> str:
        return (
            f"Loaded back, it gives the run's own greedy reply to {self.same} of {self.checked} test prompts."
        )


def export(
    run_folder: str | Path, out: str | Path, merged: bool = False, check: int = CHECKED_TURNS
) -> Agreement:
    """GRPO trains the warm start's own adapter further, so one adapter holds both."""
    out = Path(out)
    check_new(out)
    run = FinishedRun(run_folder)
    agent = run.load_agent()
    profile = agent.profile
    questions = first_questions(run, agent, check)
    prompt_format = read_prompt_format(run)
    whole = merged or profile.full_finetuning

    with stage_directory(out) as folder:
        if whole:
            model = whole_model(agent)
            ends = {"eos_token_id": sorted(agent.stop), "pad_token_id": agent.tokenizer.pad_token_id}
            model.generation_config = GenerationConfig(**ends)  # greedy, as it was evaluated
            model.save_pretrained(folder)
            loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        else:
            agent.save(folder)
            base = load_base(profile.model, profile.device, agent.backend)[0]
            loaded = PeftModel.from_pretrained(base, folder)
        agent.tokenizer.save_pretrained(folder)
        back = Agent(loaded.eval(), AutoTokenizer.from_pretrained(folder), profile, agent.backend)
        agreement = _compare(back, agent, questions)
        if prompt_format.is_constrained:  # the model was never trained on the forced tokens
            write_text(folder / "constraints.py", standalone(constraints))
        if prompt_format.schema is not None:
            write_json(folder / "reply_schema.json", prompt_format.schema)
        write_json(folder / "report.json", make_public_report(run.report))
        reply_tokens = get_reply_token_limit(agent, questions)
        card = model_card(profile, run.report, prompt_format, reply_tokens, whole, str(agreement))
        write_text(folder / "README.md", card)
        for file in folder.iterdir():  # safetensors makes its files private, whatever the umask says
            file.chmod((folder / "README.md").stat().st_mode)
    return agreement


def _compare(back: Agent, original: Agent, questions: Sequence[Question]) -> Agreement:
    """The saved template is used as it is. An agent's own `encode` would mend one that lacked its tools."""
    prompts = [chat_templates.encode(back.tokenizer, question.messages) for question in questions]
    rules = [back.vocabulary.constraint(q.schema) if q.schema else None for q in questions]
    replies = back.engine.generate(prompts, reply_room(original, questions), 0, back.stop, constraints=rules)
    same = [q.agrees(original.decode(reply).text) for q, reply in zip(questions, replies, strict=True)]
    return Agreement(sum(same), len(same))
