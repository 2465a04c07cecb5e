"""The stages that come before a learned reward: label states, fit a model to them, and test it."""

from collections.abc import Sequence
from typing import Any

from grpo_course.core.env import Env
from grpo_course.reward_models.labelled_states import LabelledState, load_states, self_play, split_games
from grpo_course.reward_models.learned import RewardModel
from grpo_course.reward_models.ranking import Marks, accuracy_of, lead_of, mark_pairs
from grpo_course.settings.profiles import Profile
from grpo_course.views.monitor import progress, say


def gather_states(env: Env, profile: Profile) -> list[LabelledState]:
    """The profile's states file, or self-play."""
    rows = load_states(profile.states) if profile.states else []
    if any(row.reply for row in rows):
        return rows
    if rows:
        say(f"No row of {profile.states} has a `reply`, so self-play is added to teach their worth.")
    with progress("self-play", profile.self_play_games) as bar:
        return rows + self_play(env, profile.self_play_games, bar.update)


def fit_and_test(
    rows: Sequence[LabelledState], profile: Profile, seed: int, blind: bool = False
) -> tuple[RewardModel, dict[str, Any] | None]:
    """A new model, and its pairwise accuracy on the games that were held out."""
    model, marks = _fit_and_mark(rows, profile, seed, blind)
    return model, accuracy_of(marks)


def fit_beside_control(
    rows: Sequence[LabelledState], profile: Profile, seed: int
) -> tuple[RewardModel, dict[str, Any]]:
    """A new model, and for the run's record, how it and its control do on the games that were held out."""
    model, marks = _fit_and_mark(rows, profile, seed, blind=False)
    _, control = _fit_and_mark(rows, profile, seed, blind=True)
    accuracies = {"position and reply": accuracy_of(marks), "reply alone": accuracy_of(control)}
    return model, {"pairwise": accuracies, "lead_over_control": lead_of(marks, control)}


def _fit_and_mark(
    rows: Sequence[LabelledState], profile: Profile, seed: int, blind: bool
) -> tuple[RewardModel, Marks]:
    training, held_out = split_games(rows)
    name = "reply alone" if blind else "reward model"
    model = RewardModel.new(profile.reward_base, profile.device, seed, blind)
    with progress(name, profile.reward_steps) as bar:
        model.fit(training, profile.reward_steps, seed=seed, on_step=lambda _: bar.update())
    marks = mark_pairs(model.score, held_out)
    found = accuracy_of(marks)
    say(
        f"{name}: picks the better reply in {found['accuracy']:.1%} of {found['pairs']} unseen pairs "
        f"({found['low']:.1%} to {found['high']:.1%})."
        if found
        else f"{name}: untested, as no held-out position has two replies with different labels."
    )
    return model, marks
