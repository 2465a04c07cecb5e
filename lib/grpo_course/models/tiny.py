"""A tiny, randomly initialised chat model that is built on the spot, for the dry profile and for tests."""

import functools
import json
import random
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grpo_course.core.episodes import collect
from grpo_course.core.policies import scripted
from grpo_course.envs import make_env

# Environments, and how many of their tasks. A change here changes every token, and spoils stored dry runs.
CORPUS = {"building": 4, "incident": 4, "supply": 4, "origami": 7}
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny_tokenizer() -> Any:
    """Byte-level BPE, so it can spell anything, with merges learned from the built-in environments' text."""
    tokenizer = Tokenizer.from_str(_learned_tokenizer())
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|pad|>", eos_token="<|end|>", chat_template=TEMPLATE
    )


@functools.cache
def _learned_tokenizer() -> str:
    corpus = ["system\nuser\nassistant\n"] * 2
    for name, tasks in CORPUS.items():
        env = make_env(name)
        for trajectory in collect(env, scripted(env, "teacher", noise=0.5), range(4)):
            corpus += [text for turn in trajectory.turns for text in (turn.prompt, turn.reply)]
        for own in map(env.for_task, env.tasks[:tasks]):
            corpus += [own.system_prompt, json.dumps(own.sample_action(random.Random(0)))]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=768,
        special_tokens=["<|pad|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return str(tokenizer.to_str())


def tiny_model(tokenizer: Any, family: str = "llama", **changes: Any) -> Any:
    """Two layers, with the same weights every time."""
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "tie_word_embeddings": False,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": None,
    }
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(settings | changes)))
        # LoRA leaves the output layer alone, so it must start large enough to allow confident tokens.
        torch.nn.init.normal_(model.get_output_embeddings().weight, std=0.3)
    return model
