"""If an upgrade of TRL or transformers moves a private name that the bridge uses, a test here names it."""

import ast
import inspect
from pathlib import Path

import pytest
from grpo_course.engine import bridge
from transformers import Trainer, TrainingArguments
from trl import GRPOTrainer

THEIR_CODE = "".join(
    map(inspect.getsource, map(inspect.getmodule, (GRPOTrainer, Trainer, TrainingArguments)))
)
LIBRARY = Path(bridge.__file__).parents[1]
OURS = {"_unsupported"}


def private_attributes(path):
    found = {node.attr for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Attribute)}
    return {name for name in found if name.startswith("_") and not name.startswith("__")}


OVERRIDDEN = {
    name
    for kind in (bridge.SharedPrefixTrainer, bridge.BatchTrainer, bridge.PromptTrainer)
    for name, member in vars(kind).items()
    if inspect.isfunction(member) and name.startswith("_") and not name.startswith("__")
}
USED = (private_attributes(Path(bridge.__file__)) | OVERRIDDEN) - OURS
FIRST_PARAMETERS = {
    "_compute_loss": ["model", "inputs"],
    "_generate_and_score_completions": ["inputs"],
    "_generate_single_turn": ["prompt_ids"],
    "_get_per_token_logps_and_entropies": ["model", "input_ids", "attention_mask", "logits_to_keep"],
    "_prepare_inputs": ["generation_batch"],
}


@pytest.mark.parametrize("name", sorted(USED))
def test_a_private_name_is_still_in_use(name):
    assert f"self.{name}" in THEIR_CODE


@pytest.mark.parametrize("name", sorted(OVERRIDDEN - OURS))
def test_an_overridden_method_takes_what_it_did(name):
    wanted = FIRST_PARAMETERS[name]
    method = getattr(GRPOTrainer, name)
    assert list(inspect.signature(method).parameters)[1 : len(wanted) + 1] == wanted


@pytest.mark.parametrize(
    "key", ["tool_mask", "num_items_in_batch", "ref_per_token_logps", "old_per_token_logps", "advantages"]
)
def test_the_loss_still_reads_an_input(key):
    assert f'"{key}"' in inspect.getsource(GRPOTrainer._compute_loss)


def test_no_other_file_uses_them():
    others = [path for path in LIBRARY.rglob("*.py") if path != Path(bridge.__file__)]
    assert not {path.name: used for path in others if (used := private_attributes(path) & USED)}
