"""Turn the episodes of several policies into a report, and say whether training worked.

A rising training curve can't say that: it is sampled, shaped, and from the states that were trained on.
Here every policy plays the same unseen seeds, and is compared on the task's own score, episode by episode.
intervals.py says how sure a difference is, and verdict.py which differences make a pass.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from grpo_course.core.abstentions import without_abstentions
from grpo_course.core.behaviour import differences, habits
from grpo_course.core.capabilities import Conversational
from grpo_course.core.constant_search import SEARCH_EPISODE_COUNT, Search
from grpo_course.core.curves import curve_warnings
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Policy, Trajectory, collect, finish
from grpo_course.core.holdout import get_split_seeds
from grpo_course.core.identifiers import find_identifier_mask
from grpo_course.core.intervals import bootstrap
from grpo_course.core.overlap import measure_overlap
from grpo_course.core.policies import can_sample, from_plan, scripted, scripted_names
from grpo_course.core.repeats import distinct_episodes
from grpo_course.core.verdict import compare, judge, usual_rivals
from grpo_course.support.errors import CourseError
from grpo_course.support.files import stamp

Report = dict[str, Any]
CANDIDATE_REPLY_COUNT = 8  # of `trained`'s most frequent free-text replies, each tried as `constant`


def evaluate(env: Env, policies: Mapping[str, Policy], episodes: int = 30, split: str = "test") -> Report:
    """Play every policy on the same whole episodes. For a verdict on `trained`, `random` is played too."""
    chosen = get_split_seeds(env, split, episodes)
    policies = _add_random_baseline(env, policies)
    played = {name: collect(env, policy, chosen, name) for name, policy in policies.items()}
    report = make_report(strengthen_constant(env, played), _rivals(env, policies), split=split)
    return report | about_score(env) | ({"note": env.note} if env.note else {})


def _add_random_baseline(env: Env, policies: Mapping[str, Policy]) -> Mapping[str, Policy]:
    needed = list(policies)[-1:] == ["trained"] and can_sample(env)
    return {"random": scripted(env, "random"), **policies} if needed else policies


def strengthen_constant(env: Env, played: dict[str, list[Trajectory]]) -> dict[str, list[Trajectory]]:
    """Return `played`, with one of `trained`'s own replies as `constant` if that scores higher.

    No search covers all replies. Without this, a model that found a better fixed reply than the search did,
    such as one that exploits a user's scorer, would pass without reading its prompts.
    """
    if list(played)[-1:] != ["trained"]:
        return played
    plans = _list_candidate_plans(env, played["trained"])
    if not plans or ("constant" not in played and "constant" in scripted_names(env)):
        return played
    plan = plans[0] if len(plans) == 1 else Search(env, SEARCH_EPISODE_COUNT).best(plans)
    candidate = collect(env, from_plan(plan), [t.seed for t in played["trained"]], "constant")
    if "constant" not in played:
        return {"constant": candidate} | played
    scored, _ = without_abstentions({**played, "candidate": candidate})
    old_score, new_score = (fmean(t.score for t in scored[name]) for name in ("constant", "candidate"))
    return played | {"constant": candidate} if new_score > old_score else played


def _list_candidate_plans(env: Env, trained: Sequence[Trajectory]) -> list[list[str]]:
    """Return the fixed replies, or the fixed sequence of replies, that `trained` gives most often."""
    turns = [turn for trajectory in trained for turn in trajectory.turns]
    is_free_text = not can_sample(env)
    if len(turns) == len(trained) or (is_free_text and isinstance(env, Conversational)):
        counts = Counter(t.turns[-1].reply for t in trained if t.turns[-1].valid)
        return [[reply] for reply, _ in counts.most_common(CANDIDATE_REPLY_COUNT if is_free_text else 1)]
    # Episodes of several turns are slow, so only a reply or a sequence with a majority is played.
    counts = Counter(turn.reply for turn in turns if turn.valid)
    sequences = Counter(tuple(turn.reply for turn in t.turns) for t in trained if t.turns[-1].valid)
    plans = [[reply] for reply, count in counts.items() if count > len(turns) / 2]
    return plans + [
        list(replies)
        for replies, count in sequences.items()
        if count > len(trained) / 2 and len(set(replies)) > 1
    ]


def about_score(env: Env) -> Report:
    """Where the score is one of a user's reward functions, a report says which."""
    return {"score_name": env.score_name} if env.score_name else {}


def evaluate_tasks(
    env: Env, policies: Mapping[str, Policy], episodes: int = 30, split: str = "test"
) -> list[Report]:
    """A report for each of the environment's tasks. All are played in step, so a model gets one batch."""
    envs = list(map(env.for_task, env.tasks))
    starts = [(own, seed) for own in envs for seed in get_split_seeds(own, split, episodes)]
    played = {
        name: finish([Episode.start(own, seed) for own, seed in starts], policy, name)
        for name, policy in _add_random_baseline(env, policies).items()
    }
    by_task = [
        {name: [t for t in own if t.task == task] for name, own in played.items()} for task in env.tasks
    ]
    return [
        make_report(strengthen_constant(task_env, task_played), _rivals(env, policies), split=split)
        for task_env, task_played in zip(envs, by_task, strict=True)
    ]


def _rivals(env: Env, policies: Mapping[str, Policy]) -> list[str]:
    """An environment that has no `constant` is not asked for one."""
    if "trained" not in policies:
        return []
    return [
        name
        for name in usual_rivals(policies)
        if name != "constant" or name in [*policies, *scripted_names(env)]
    ]


def make_report(
    played: Mapping[str, Sequence[Trajectory]],
    rivals: Sequence[str] | None = None,
    log: Sequence[Mapping[str, float]] | None = None,
    warnings: Sequence[str] = (),
    split: str = "test",
    training_prompts: Iterable[str] | None = None,
    test_number: int = 1,
) -> Report:
    """Scores, validity and habits for each policy, and the last policy compared with each of the others.

    If the last is `trained`, the verdict says whether it beats `rivals`, and each of `random`, `constant` and
    `base` that was played. `test_number` counts this test and the earlier tests of the same run.
    A run with no warm start gives the very same list for `base` and `warm_start`.
    """
    episodes = {tuple((t.env, t.task, t.seed) for t in trajectories) for trajectories in played.values()}
    if len(episodes) != 1 or episodes == {()}:
        raise CourseError("A report needs one or more policies, all played on the same task and seeds.")
    same_as = (
        {"warm_start": "base"} if "base" in played and played.get("warm_start") is played["base"] else {}
    )
    played, abstentions = without_abstentions(played)
    own = {name: trajectories for name, trajectories in played.items() if name not in same_as}
    labels = distinct_episodes(own.values())
    subject = list(own)[-1]
    policies = {name: _summary(trajectories, labels) for name, trajectories in played.items()}
    for name, original in same_as.items():
        policies[name]["same_as"] = original
    comparisons = {
        name: compare(policies[subject]["scores"], policies[name]["scores"], labels, test_number)
        | {"behaviour": differences(played[name], played[subject])}
        for name in played
        if name != subject
    }
    first = played[subject][0]
    report = stamp("report") | {
        "env": first.env,
        "task": first.task,
        "split": split,
        "seeds": [trajectory.seed for trajectory in played[subject]],
        "distinct_episodes": len(set(labels)),
        "policies": policies,
        "subject": subject,
        "comparisons": comparisons,
        "warnings": list(dict.fromkeys([*warnings, *curve_warnings(log or [])])),
        **abstentions,
    }
    if subject == "trained":
        asked = (
            usual_rivals(own)
            if rivals is None
            else [*(name for name in ("random", "constant", "base") if name in own), *rivals]
        )
        excused = {*same_as, *(["constant"] if "constant" not in own and _free_text(own[subject]) else [])}
        report["rivals"] = [name for name in dict.fromkeys(asked) if name not in excused]
        report["test_number"] = test_number
        if training_prompts is not None:
            mask = find_identifier_mask(own.values())
            report["overlap"] = measure_overlap(own, training_prompts, mask, labels, report)
        report["verdict"] = judge(report)
    return report


def _free_text(trajectories: Sequence[Trajectory]) -> bool:
    """Whether the reply itself is the action, so that there may be no constant to play."""
    valid = [turn for trajectory in trajectories for turn in trajectory.turns if turn.valid]
    return trajectories[0].env == "prompts" or (
        bool(valid) and all(t.action == {"text": t.reply} for t in valid)
    )


def _summary(trajectories: Sequence[Trajectory], labels: Sequence[int]) -> dict[str, Any]:
    scores = [trajectory.score for trajectory in trajectories]
    score, low, high = bootstrap(scores, labels)
    # A function in TRL's form also grades a truncated reply, which then has no error.
    valid = fmean(turn.valid and not turn.said.truncated for t in trajectories for turn in t.turns)
    summary = {"score": score, "low": low, "high": high, "valid_rate": valid, "episodes": len(scores)}
    summary["steps"] = fmean(len(trajectory.turns) for trajectory in trajectories)
    metrics = {
        name: fmean(t.metrics[name] for t in trajectories if name in t.metrics)
        for name in trajectories[0].metrics
    }
    return summary | habits(trajectories) | {"metrics": metrics, "scores": scores}
