"""The README of an exported model: what it is, what was measured, and how to load it."""

import html
import re
from pathlib import Path

from huggingface_hub import ModelCardData

from grpo_course.core.evaluation import Report
from grpo_course.exports.prompt_format import PromptFormat
from grpo_course.exports.public_report import make_public_report
from grpo_course.settings.profiles import TINY, Profile
from grpo_course.views.tables import report_table, verdict_text

WHOLE = """from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")"""
ADAPTER = """from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

base = AutoModelForCausalLM.from_pretrained({model!r}, dtype="float32")
model = PeftModel.from_pretrained(base, folder)"""
FOUR_BIT_ADAPTER = """from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
base = AutoModelForCausalLM.from_pretrained({model!r}, dtype="float32", quantization_config=bits)
model = PeftModel.from_pretrained(base, folder)"""

CONSTRAINT = """sys.path.append(str(folder))
from constraints import Vocabulary

schema = json.loads({schema_path}.read_text(encoding="utf-8"))
constraint, start = Vocabulary(tokenizer).constraint(schema), prompt["input_ids"].shape[1]
options["prefix_allowed_tokens_fn"] = lambda _, tokens: constraint.next_tokens(tokens[start:].tolist())
"""
NEEDS_CONSTRAINT = """
**It needs its constraint.** It was trained and tested with its replies held to a JSON Schema, and never
learned to write the parts that the schema forces. `constraints.py` does that with llguidance, which you must
install. Download the folder first, if it is on the Hub. A server's own JSON Schema option is no substitute:
it allows white space that the model never saw, which can cost most of the score.
"""
CHANGING_SCHEMA = """
The schema changes from turn to turn, so none is included. Before each turn, save the environment's
`reply_schema()` as `turn_schema.json`.
"""
CHANGING_CONTEXT = """
In training, each case had its own system prompt or example messages. Those are data, and are not included.
Add yours to `messages`.
"""
TOOLS = """
The first message carries the tools, and the saved chat template reads them there. If a reply is a call, run
it, and add the call and a `tool` message with its result before you ask again.
"""


def _text(users: str) -> str:
    """A user's words, with nothing left in them that Markdown or HTML would act on."""
    return re.sub(r"([\\`*\[\]|$])", r"\\\1", html.escape(" ".join(users.split()), quote=False))


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _method(profile: Profile, report: Report) -> str:
    stages = ["an earlier adapter"] if profile.warm_from else []
    minutes = report["run"].get("minutes", {})
    if profile.warm_steps and profile.transcripts:
        stages.append("imitation of transcripts")
    elif profile.warm_steps and profile.warm_starts and "collect" in minutes:
        stages.append("imitation of a script")
    stages += ["GRPO"] if "trained" in report["policies"] else []
    return f"trained by {', then by '.join(stages)}" if stages else "not trained"


def model_card(
    profile: Profile,
    report: Report,
    prompt_format: PromptFormat,
    reply_tokens: int,
    whole: bool,
    agreement: str,
) -> str:
    report = make_public_report(report)
    header = ModelCardData(
        base_model=None if profile.model == TINY or Path(profile.model).is_dir() else profile.model,
        library_name="transformers" if whole else "peft",
        pipeline_tag="text-generation",
        tags=["grpo", "trl"],
    )
    table = report_table(report).reset_index(names="policy")
    rows = [list(table.columns), ["---"] * len(table.columns), *table.to_numpy().tolist()]
    results = "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)
    load = WHOLE if whole else ADAPTER if profile.backend == "plain" else FOUR_BIT_ADAPTER
    constrained = prompt_format.is_constrained
    schema_path = (
        'Path("turn_schema.json")' if prompt_format.schema_varies else 'Path(folder, "reply_schema.json")'
    )
    constraint = CONSTRAINT.format(schema_path=schema_path) if constrained else ""
    code = f"""{load.format(model=profile.model)}
tokenizer = AutoTokenizer.from_pretrained(folder)
messages = {prompt_format.make_messages("YOUR PROMPT")!r}
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
options = {{"max_new_tokens": {reply_tokens}, "do_sample": False, "repetition_penalty": 1.0}}
{constraint}tokens = model.generate(**prompt.to(model.device), **options)
reply = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
print(reply)"""
    imports = "import json\nimport sys\nfrom pathlib import Path\n\n" if constrained else ""
    notes = [
        NEEDS_CONSTRAINT if constrained else "",
        CHANGING_SCHEMA if prompt_format.schema_varies else "",
        CHANGING_CONTEXT if prompt_format.context_varies else "",
        TOOLS if prompt_format.tools else "",
    ]
    seed = report["run"]["seed"]
    scope = "trained and tested on this one task alone"
    if profile.curriculum != "none":
        scope = "trained on a curriculum of the environment's tasks, and tested on this one"
    return f"""---
{header.to_yaml()}
---

# {_text(Path(profile.model).name)} for {_text(report["env"])}, task {_text(report["task"])}

{"A whole model" if whole else "A LoRA adapter"}, {_method(profile, report)}, with seed {seed}.
It was {scope}. The base model's licence applies.

## Results

Greedy play on {len(report["seeds"])} test episodes, with 95% bootstrap intervals.
The hardware was {_text(report["run"]["hardware"])}. `report.json` has the metrics and hyperparameters.

{results}

{_fenced("text", verdict_text(report, advice=False))}

{agreement}

## Use

Set `folder` to this folder, or to its name on the Hub. Before each prompt, the model was shown up to
{profile.history_tokens} tokens of the episode's earlier turns.
{"".join(notes)}
{_fenced("python", imports + code)}
"""
