"""A language model and a task that are small enough for a whole GRPO run to take seconds.

The prompt is three digits, and the task is to name the largest. The model restates them and then answers:

    3 7 2 =   ->   3 7 2 so 7

Like a real base model, it knows the form and is sometimes right. Its habit is to name the first digit, and
at times it hedges, as in "so 3 or 7". The last number is the one that counts.
"""

import copy
import functools
import itertools
import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import pandas as pd
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback
from transformers.utils import logging
from trl import GRPOConfig, GRPOTrainer

Row = dict[str, Any]
WORDS = ["<pad>", "<end>", "=", "so", "or", *"0123456789"]
REPLY_TOKENS = 16
HELD_OUT = 200
OPTIONS = {
    "max_steps": 40,
    "num_generations": 8,
    "per_device_train_batch_size": 64,
    "max_completion_length": REPLY_TOKENS,
    "learning_rate": 2e-4,
    "lr_scheduler_type": "constant",
    "beta": 0.0,
    "logging_steps": 1,
}
QUIET_ON_A_CPU = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def row_of(digits: Sequence[int]) -> Row:
    return {"prompt": " ".join(map(str, digits)) + " =", "answer": max(digits)}


def rows(split: str = "train") -> list[Row]:
    """800 prompts to `train` on, or the 200 others to `test` on."""
    every = list(itertools.product(range(10), repeat=3))
    random.Random(0).shuffle(every)
    return list(map(row_of, {"test": every[:HELD_OUT], "train": every[HELD_OUT:]}[split]))


def last_number(completions: list[str], answer: list[int], **_: Any) -> list[float]:
    """A reward in TRL's form: 1 if the last number in the reply is the answer."""
    numbers = [[word for word in reply.split() if word.isdigit()] for reply in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


def tokenizer() -> Any:
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", padding_side="left"
    )


def base_model() -> Any:
    """A fresh copy. The first call pretrains it, which takes a few seconds."""
    return copy.deepcopy(_pretrained())


@functools.cache
def _pretrained() -> Any:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
    rng = random.Random(0)
    known = rows()
    steps = 300
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        for _ in range(steps):
            texts = [torch.tensor(_pretraining_text(row, rng)) for row in rng.choices(known, k=64)]
            ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
            model(ids, labels=ids.masked_fill(ids == 0, -100)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return model.eval()


def _pretraining_text(row: Row, rng: random.Random) -> list[int]:
    digits = row["prompt"].split()[:-1]
    guess = rng.choices([digits[0], str(row["answer"]), str(rng.randrange(10))], [0.5, 0.25, 0.25])
    words = [*digits, "=", *digits, "so", *guess]
    while len(words) < 14 and rng.random() < 0.2:
        words += ["or", rng.choice(digits)]
    return [WORDS.index(word) for word in [*words, "<end>"]]


def replies(model: Any, asked: Sequence[Row]) -> list[str]:
    """The greedy reply to each row, with room to finish."""
    words = tokenizer()
    batch = words([row["prompt"] for row in asked], padding=True, return_tensors="pt")
    said = model.generate(**batch, max_new_tokens=REPLY_TOKENS, do_sample=False)
    return words.batch_decode(said[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)


def scores(model: Any, asked: Sequence[Row] | None = None) -> list[float]:
    """1 or 0 for each row: by default, for each of the test's."""
    asked = asked or rows("test")
    return last_number(replies(model, asked), [row["answer"] for row in asked])


@dataclass(frozen=True)
class Trained:
    model: Any
    log: pd.DataFrame  # TRL's own figures, a row for each step

    @property
    def accuracy(self) -> float:
        return fmean(scores(self.model))


def train(
    reward: Callable[..., list[float]] = last_number, data: Sequence[Row] | None = None, **options: Any
) -> Trained:
    """Train the base model with stock TRL. Any option of `GRPOConfig` replaces the one in `OPTIONS`."""
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(folder, **(OPTIONS | QUIET_ON_A_CPU | options))
        model = base_model()
        if config.beta:  # TRL loads the reference from where the model came from
            model.save_pretrained(folder)
            model.config.name_or_path = folder
        dataset = Dataset.from_list(list(data or rows()))
        trainer = GRPOTrainer(model, reward, config, dataset, processing_class=tokenizer())
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    log = pd.DataFrame(trainer.state.log_history[:-1]).set_index("step")  # the last row is a summary
    return Trained(model.eval(), log)
