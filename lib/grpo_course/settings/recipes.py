"""The settings that version 1 of the run format had by default. They are frozen: never change a value here.

They serve twice. A stored run that lacks a setting gets its value from here, whatever today's default is.
And they are the `warm_start` recipe, which a profile turns to when it is asked for a teacher.
"""

from types import MappingProxyType

VERSION_1 = MappingProxyType(
    {
        "name": "cpu",
        "note": "",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "device": "cpu",
        "backend": "plain",
        "full_finetuning": False,
        "lora_rank": 16,
        "lora_layers": 0.4,
        "max_reply_tokens": 0,
        "history_tokens": 0,
        "shared_prefixes": True,
        "teacher": "teacher",
        "strong_teacher": "heuristic",
        "strong_share": 0.0,
        "noise": 0.7,
        "transcripts": "",
        "warm_from": "",
        "warm_steps": 45,
        "warm_prompts": 6,
        "warm_learning_rate": 0.001,
        "steps": 120,
        "minutes": 0.0,
        "groups": "steps",
        "curriculum": "none",
        "promote_at": 0.6,
        "prompts_per_step": 4,
        "group_size": 8,
        "prompts_per_pass": 4,
        "learning_rate": 0.0005,
        "beta": 0.2,
        "temperature": 1.0,
        "format_weight": 1.0,
        "step_weight": 0.75,
        "final_weight": 0.25,
        "rewards": "",
        "learned_weight": 0.0,
        "reward_model": "",
        "reward_base": "distilbert/distilbert-base-uncased",
        "reward_steps": 160,
        "states": "",
        "self_play_games": 600,
        "checkpoint_every": 10,
        "validate_every": 20,
        "validation_episodes": 6,
        "test_episodes": 30,
        # Version 1 had no such settings, and always did this.
        "recipe": "warm_start",
        "decoding": "free",
        "continuation": "script",
        "playout_turns": 1,
        "exploration": 0.0,
        "whitening": False,
        "text_temperature": 1.0,
        "cut_off_penalty": 2.0,
        "precision": "fp32",
        "signal_check": "stop",
        "thinking": True,
        "warm_episodes": 100,
        "trl": {},
    }
)
# Naming any of these asks for a warm start.
TEACHING = (
    *("teacher", "strong_teacher", "strong_share", "noise", "transcripts"),
    *("warm_from", "warm_steps", "warm_prompts"),
)
