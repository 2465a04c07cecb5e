"""Every setting, with its default, its help and its limits.

Flags, `--set`, environment variables and the tables in docs/reference.md are all made from this file.
The defaults are those of the `cpu` profile with the `direct` recipe.
"""

from dataclasses import dataclass
from typing import Any

from grpo_course.core.curriculum import KINDS
from grpo_course.settings.declaring import setting

BACKENDS = ("auto", "plain", "half", "bitsandbytes", "unsloth")


@dataclass(frozen=True)
class ModelSettings:
    """The model"""

    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "any causal model with a chat template, by its Hub name or folder",
        flag="--model",
    )
    device: str = setting("cpu", "mps is an Apple GPU", choices=("cpu", "cuda", "mps"))
    backend: str = setting(
        "plain", "what loads the model", flag="--backend", choices=BACKENDS, see="hardware.md#back-ends"
    )
    precision: str = setting(
        "fp32",
        "of the layers' products; auto takes bf16 where that is faster, but learning is less steady",
        choices=("auto", "fp32", "bf16"),
        see="speed.md#precision",
    )
    shared_prefixes: bool = setting(True, "false takes stock TRL's path", see="speed.md")
    full_finetuning: bool = setting(
        False, "train every weight; --full also lowers both learning rates, to untuned values"
    )
    lora_rank: int = setting(16, "of the adapter; alpha is twice the rank", flag="--rank")
    lora_layers: float = setting(
        0.4, "the share of layers, from the top, with LoRA on all their projections", most=1
    )


@dataclass(frozen=True)
class ReplySettings:
    """Prompts and replies"""

    decoding: str = setting(
        "constrained",
        "constrained holds each reply to the environment's schema, if it has one",
        choices=("constrained", "free"),
    )
    thinking: bool = setting(
        False,
        "false stops a model that would open with a think block; naming it true also turns decoding to free",
        see="own-data.md#thinking",
    )
    max_reply_tokens: int = setting(
        0,
        "0 leaves it to the environment (44 to 96), or for a dataset on a GPU, to the model's own replies",
        flag="--reply-tokens",
        least=0,
    )
    history_tokens: int = setting(
        0, "room for the episode's earlier turns; with 0 the model sees only the present prompt", least=0
    )
    temperature: float = setting(1.0, "in training; evaluation is greedy")
    text_temperature: float = setting(0.7, "multiplies temperature where there is no constraint")


@dataclass(frozen=True)
class WarmStartSettings:
    """The warm start"""

    warm_steps: int = setting(0, "its updates", least=0)
    warm_prompts: int = setting(6, "examples in each update")
    warm_episodes: int = setting(100, "how many the teacher plays; an episode of one turn is one example")
    warm_learning_rate: float = setting(1e-3, "at its peak")
    teacher: str = setting("teacher", "the script that it imitates")
    strong_teacher: str = setting("heuristic", "a second script")
    strong_share: float = setting(0.0, "the second script's share of the episodes", least=0, most=1)
    noise: float = setting(
        0.7, "the chance that each choice in an action is replaced by a random one", least=0, most=1
    )
    transcripts: str = setting(
        "",
        "a file of conversations to imitate, instead of a script",
        flag="--transcripts",
        see="own-environment.md#the-warm-start",
    )
    warm_from: str = setting(
        "", "an adapter's folder, to begin from instead of the base model; alone, it is the warm start"
    )


@dataclass(frozen=True)
class GRPOSettings:
    """GRPO"""

    recipe: str = setting(
        "direct",
        "gives the default of each setting that is not named",
        choices=("direct", "warm_start"),
        see="recipe.md",
    )
    steps: int = setting(
        300, "updates; naming it turns minutes off, and 0 stops after the warm start", flag="--steps", least=0
    )
    minutes: float = setting(
        0.0,
        "above 0, train for this long: direct goes by the clock, and warm_start times five steps",
        flag="--minutes",
        least=0,
    )
    prompts_per_step: int = setting(8, "over all processes")
    group_size: int = setting(16, "replies per prompt", flag="--group-size")
    prompts_per_pass: int = setting(
        8, "prompts (or whole episodes) in memory at once; it changes speed and memory, not the gradient"
    )
    learning_rate: float = setting(
        5e-4, "it falls linearly to zero; under direct, over the second half", flag="--learning-rate"
    )
    beta: float = setting(
        0.0, "the weight of the KL term, per token, against the model that GRPO starts from", least=0
    )
    exploration: float = setting(
        0.7, "the entropy to begin with, as a share of the most; 0 turns the pull off", least=0, most=1
    )
    whitening: bool = setting(True, "of the adapter's inputs, in the optimiser, where there is a constraint")
    groups: str = setting(
        "steps",
        "compare replies to one state, or whole episodes from one seed",
        choices=("steps", "episodes"),
        see="recipe.md#credit",
    )
    continuation: str = setting(
        "recalled",
        "who plays on after the reply that is judged",
        choices=("recalled", "own", "constant", "script"),
    )
    playout_turns: int = setting(12000, "the most turns in a step for playing replies out more than once")
    trl: dict[str, Any] = setting(
        {}, "options for GRPOConfig; --trl KEY=VALUE adds one", see="own-data.md#trls-options"
    )
    curriculum: str = setting(
        "none", "how training moves through the tasks", choices=KINDS, see="incident.md#curriculum"
    )
    promote_at: float = setting(
        0.6, "the validation score that ends a stage of the adaptive curriculum", least=0, most=1
    )


@dataclass(frozen=True)
class RewardSettings:
    """The reward"""

    format_weight: float = setting(
        1.0, "at least step_weight plus final_weight, so that no flawed reply can win"
    )
    step_weight: float = setting(
        0.0,
        "of the step reward; under direct, naming this or the next gives the other the rest of 1",
        least=0,
    )
    final_weight: float = setting(1.0, "of the episode's score", least=0)
    cut_off_penalty: float = setting(
        0.5, "for a reply that runs out of tokens; with 0 it is only wrong", least=0
    )
    rewards: str = setting(
        "",
        "functions of your own, as FILE.py:NAME=WEIGHT, with commas between them; --reward adds one",
        see="own-environment.md#rewards-of-your-own",
    )
    learned_weight: float = setting(
        0.0, "above 0, a reward model is a term of the reward", least=0, see="diplomacy.md#the-reward-model"
    )
    reward_model: str = setting(
        "", "a trained reward model's folder; without it, a run trains its own", flag="--reward-model"
    )
    reward_base: str = setting("sentence-transformers/all-MiniLM-L6-v2", "the encoder that it starts from")
    reward_steps: int = setting(160, "its updates")
    states: str = setting("", "a file of labelled states to train it on", flag="--states")
    self_play_games: int = setting(600, "played to make those states, if there is no such file")


@dataclass(frozen=True)
class RunSettings:
    """Checks and tests"""

    signal_check: str = setting(
        "stop", "what a run with nothing to learn from does; --force is warn", choices=("stop", "warn", "off")
    )
    checkpoint_every: int = setting(50, "steps")
    validate_every: int = setting(
        50, "steps; validation is for watching, and the last step's weights are the ones kept", least=0
    )
    validation_episodes: int = setting(6, "under direct, at least a tenth of the test")
    test_episodes: int = setting(
        30, "under direct, as many more as the task can afford, unless it is named", see="recipe.md#the-test"
    )


GROUPS = (ModelSettings, ReplySettings, WarmStartSettings, GRPOSettings, RewardSettings, RunSettings)
