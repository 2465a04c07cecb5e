"""Other families of chat model, with their real templates (TRL ships them) and tiny random weights."""

import copy
import functools
import json
from pathlib import Path

import grpo_course as course
import pytest
import trl
from grpo_course import Episode, PromptsEnv, ToolEnv
from grpo_course.models.tiny import tiny_model, tiny_tokenizer
from toy import Lamp
from transformers import AutoConfig, AutoModelForCausalLM

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
CHATML = ["<|im_end|>", "<|im_start|>"]
GEMMA = ["<end_of_turn>", "<start_of_turn>"]
FAMILIES = {  # template: architecture, its special tokens with the one that ends a turn first, and settings
    "llama3_2": (
        "llama",
        ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
        {"attention_dropout": 0.3},
    ),
    "qwen2_5": ("qwen2", CHATML, {}),
    "qwen3": ("qwen3", CHATML, {}),
    "qwen3_5_think": ("qwen3", CHATML, {}),
    "gemma": ("gemma2", GEMMA, {}),
    "gemma3": ("nested", GEMMA, {}),
    "phi3": ("phi3", ["<|end|>", "<|user|>", "<|assistant|>"], {"resid_pdrop": 0.3}),
    "phi3_5": ("gpt2", ["<|end|>", "<|user|>", "<|assistant|>"], {}),  # GPT-2 has dropout by default
}
ROWS = [{"prompt": f"Add {n} to itself.", "answer": 2 * n} for n in range(40)]
blank_tokenizer = functools.cache(tiny_tokenizer)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def with_pictures(tokenizer):
    """Gemma 3 keeps its language model's settings under `text_config`."""
    text = tiny_model(tokenizer, "gemma3_text").config.to_dict()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return AutoModelForCausalLM.from_config(config)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    architecture, special, settings = FAMILIES[request.param]
    tokenizer = copy.deepcopy(blank_tokenizer())
    tokenizer.add_special_tokens({"eos_token": "<|end_of_text|>", "bos_token": "<|begin|>"})
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template = (TEMPLATES / f"{request.param}.jinja").read_text(encoding="utf-8")
    model = (
        with_pictures(tokenizer)
        if architecture == "nested"
        else tiny_model(tokenizer, architecture, **settings)
    )
    folder = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return course.get_profile("dry", model=str(folder), steps=2, prompts_per_step=2, group_size=4), special[0]


def shown(agent, episode):
    return agent.tokenizer.decode(agent.encode(agent.messages(episode)))


def test_it_is_shown_its_system_prompt_and_taught_its_own_end_of_turn(family):
    profile, end = family
    agent = course.load_agent(profile)
    assert "Be brief." in shown(agent, Episode.start(PromptsEnv(ROWS, "number", "Be brief."), 0))
    assert agent.tokenizer.decode(agent.encode_reply("hello")) == f"hello{end}"
    assert agent.decode(agent.encode_reply("hello")) == course.Reply("hello")


@pytest.mark.parametrize("recipe", ["direct", "warm_start"])
def test_it_trains_from_a_kl_of_zero(family, recipe, tmp_path):
    profile = family[0].but(recipe=recipe, beta=0.1, warm_steps=0, max_reply_tokens=12, validate_every=0)
    env = Lamp() if recipe == "direct" else PromptsEnv(ROWS, lambda completions: list(map(len, completions)))
    run = course.Run(env, profile.but(signal_check="off"), tmp_path / "run")
    course.load_agent(profile, run.train())
    log = course.load_log(run.path)
    assert log[0]["kl"] < 1e-6 and any(row["grad_norm"] for row in log)


def test_thinking_is_off_unless_it_is_asked_for(family):
    episode = Episode.start(Lamp(), 0)
    off, on = (shown(course.load_agent(family[0].but(thinking=think)), episode) for think in (False, True))
    thinks = "qwen3" in family[0].model
    assert off.rstrip().endswith("</think>") == thinks and "</think>" not in on


def test_a_call_in_its_own_template_is_run_and_the_result_is_shown(family):
    profile, end = family
    agent = course.load_agent(profile)
    episode = Episode.start(ToolEnv(ROWS, "number", [add]), 0)
    asking = shown(agent, episode)
    assert "Add two numbers." in asking

    call = {"name": "add", "arguments": {"a": 700, "b": 77}}
    asked = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    whole = agent.tokenizer.apply_chat_template([*episode.messages(), asked], tokenize=False)
    assert whole.startswith(asking)
    written = whole.removeprefix(asking).partition(end)[0]
    step = episode.step(agent.decode(agent.encode_reply(written)))
    assert (step.action, json.loads(step.prompt)) == (call, 777)
    assert "777" in shown(agent, episode)
