"""The part of a script that is about a dataset: its rows as the run split them, its rewards and its tools."""

import json
from collections.abc import Sequence
from typing import Any

from grpo_course.core.episodes import Episode
from grpo_course.envs.prompts import PromptsEnv
from grpo_course.envs.sources import Source
from grpo_course.envs.with_tools import MOST_CALLS, ToolEnv
from grpo_course.exports.script import rewards
from grpo_course.exports.script.files import Files
from grpo_course.settings.profiles import Profile
from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import split_weight

# TRL, or the script, gives columns of these names a meaning of its own.
RESERVED = {"image", "images", "prompts", "completions", "completion_ids", "row_json", "shown", "said"}


def describe(env: PromptsEnv, source: Source, profile: Profile, files: Files) -> dict[str, Any]:
    tools = list(env.tools.functions) if isinstance(env, ToolEnv) else []
    functions = [rewards.scorer(entry, env, files, bool(tools)) for entry in source.scores]
    terms = filter(str.strip, profile.rewards.split(","))
    functions += [rewards.term(entry, env, files, bool(tools)) for entry in terms]
    if odd := [function.name for function in functions if function.form == "episode"]:
        raise CourseError(
            f"The reward function {odd[0]} takes the course's (episode, reply), and a dataset's script has "
            "no course. Write it in TRL's form, f(prompts, completions, **columns), and run again."
        )
    whole_rows = any(function.form == "row" for function in functions)
    for split in ("train", "test"):
        seeds = env.seeds(split, len(env.rows[split]))
        files.add_text(f"{split}.jsonl", _lines(env, seeds, whole_rows))
    return {
        "functions": functions,
        "tools": dict(zip(tools, map(files.import_theirs, source.tools), strict=True)),
        "tool_schemas": env.tools.schemas if isinstance(env, ToolEnv) else None,
        "needs_math_verify": any(split_weight(entry)[0] == "math" for entry in source.scores),
        "most_calls": MOST_CALLS,
        "train_rows": len(env.rows["train"]),
        "constrained": False,
        "teachers": {},
    }


def _lines(env: PromptsEnv, seeds: Sequence[int], whole_rows: bool) -> str:
    """Each prompt becomes the messages that the model was shown. Every row gets every column."""
    columns = dict.fromkeys(name for rows in env.rows.values() for row in rows for name in row)
    if clash := RESERVED & columns.keys():
        raise CourseError(f"A script can't pass on a column named {min(clash)!r}. Rename it, and run again.")
    lines = []
    for seed in seeds:
        row = env.row_for(seed)
        first, *others = Episode.start(env, seed).messages()
        shown = [{"role": first["role"], "content": first["content"]}, *others]  # the script adds any tools
        try:
            whole = {"row_json": json.dumps(row)} if whole_rows else {}
            lines.append(json.dumps(columns | dict(row) | {"prompt": shown} | whole))
        except TypeError as failure:
            raise CourseError(
                f"A script keeps its rows as JSON, and these hold something else: {failure}."
            ) from None
    return "".join(f"{line}\n" for line in lines)
