"""A run's last stage: play every policy on the same test seeds, and write the report."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from grpo_course.core.abstentions import is_unscored
from grpo_course.core.capabilities import Conversational
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Policy, Trajectory, collect
from grpo_course.core.evaluation import Report, about_score, make_report, strengthen_constant
from grpo_course.core.holdout import get_split_seeds
from grpo_course.core.policies import scripted, scripted_names
from grpo_course.core.replies import Reply
from grpo_course.core.verdict import RIVALS
from grpo_course.exports.questions import first_chats, first_schemas
from grpo_course.runs.regrading import count_changed_scores, regrade_trajectories
from grpo_course.runs.sampled import SAMPLES, full_marks, pass_at
from grpo_course.runs.sizing import affordable_episodes
from grpo_course.runs.stages import Stages
from grpo_course.storage.logs import load_log
from grpo_course.storage.reports import load_report
from grpo_course.storage.trajectories import save_trajectories
from grpo_course.support.files import atomic, write_json
from grpo_course.support.user_code import digest
from grpo_course.views.monitor import say
from grpo_course.views.plots import plot_report

SAMPLED_PROMPTS = 48  # for pass@k
REGRADED_WARNING = (
    "The same replies got other scores than in an earlier test, so the reward has changed or is not "
    "deterministic. Every score here is from the current reward, but training may have used another."
)


class FinalTest:
    def __init__(self, stages: Stages, env: Env) -> None:
        self.stages = stages
        self.env = env
        self.folder = stages.folder
        self.path = stages.path
        self.profile = stages.folder.profile

    def report(
        self, adapters: dict[str, Path | None], had_warm_start: bool, training_prompts: Iterable[str] | None
    ) -> Report:
        """The scripts play, and then each adapter. The last is the report's subject."""
        trained = {"trained": adapters["trained"]} if "trained" in adapters else {}
        played = {
            name: self._play(name, partial(scripted, self.env, name), reuse_replies=False)
            for name in scripted_names(self.env)
        }
        for name, path in adapters.items():
            untrained = name == "warm_start" and trained and not had_warm_start
            played[name] = played["base"] if untrained else self._play(name, partial(self.stages.agent, path))
        played = strengthen_constant(self.env, played)
        extras = self._about_decoding({"base": None} | trained, list(adapters))
        if "constrained" in extras:
            extras["reply_schemas"] = first_schemas(self.env, played[self.folder.final_policy])
        if isinstance(self.env, Conversational):
            extras["test_messages"] = first_chats(self.env, played[self.folder.final_policy])

        with self.folder.locked():
            if "constant" in played:
                save_trajectories(played["constant"], self.path / "episodes/constant.jsonl")
            test_number = self._record_test(played["trained"]) if trained else 1
            log = load_log(self.path) if trained else None
            record = self.folder.record
            facts = {key: value for key, value in record.items() if key not in ("format", "version")}
            rivals = [n for n in (RIVALS if had_warm_start else ("constant", "base")) if n in played]
            warned = [*record.get("warnings", []), *record.get("edits", [])]
            if count := record.get("excluded_transcripts"):
                warned.append(
                    f"{count} transcripts contain a test case, and were left out of the warm start."
                )
            report = make_report(played, rivals, log, warned, "test", training_prompts, test_number)
            report |= about_score(self.env) | extras
            report["note"] = f"{self.profile.note} {self.env.note}".strip()
            report["run"] = facts | self._passed_teacher(log or [])
            write_json(self.path / "report.json", report)
            with atomic(self.path / "report.png") as file:
                plot_report(report, log).savefig(file, format="png", dpi=110)
        return report

    def _record_test(self, trained: Sequence[Trajectory]) -> int:
        """Return the number of different test results that this run has had, including `trained`."""
        # A run that was extended before `test_results` was recorded has only its earlier reports.
        earlier_reports = self.path.glob("earlier/*/report.json")
        earlier_count = sum("verdict" in load_report(file) for file in earlier_reports)
        result = digest([earlier_count, [(t.seed, round(t.score, 6)) for t in trained]])
        results = self.folder.record.get("test_results", [])
        if result not in results:
            self.folder.note(test_results=(results := [*results, result]))
        return max(len(results), earlier_count + 1)

    def get_test_seeds(self) -> Sequence[int]:
        """The direct recipe takes as many as the task can afford, unless a number was asked for."""
        count = self.profile.test_episodes
        if (
            self.profile.recipe == "direct"
            and self.profile.name != "dry"
            and "test_episodes" not in self.profile.named
        ):
            with self.folder.locked():
                if "test_episodes" not in self.folder.record:
                    self.folder.note(test_episodes=affordable_episodes(self.env, count))
        return get_split_seeds(self.env, "test", self.folder.record.get("test_episodes", count))

    def validation_seeds(self) -> Sequence[int]:
        count = self.profile.validation_episodes
        tenth = len(self.get_test_seeds()) // 10
        if self.profile.recipe == "direct" and "validation_episodes" not in self.profile.named:
            count = max(count, tenth)
        return get_split_seeds(self.env, "validation", count)

    def _play(self, name: str, load: Callable[[], Policy], reuse_replies: bool = True) -> list[Trajectory]:
        """A scripted policy is code that may have been edited, so its stored replies are not reused."""
        seeds = self.get_test_seeds()

        def play() -> list[Trajectory]:
            say(f"Playing {len(seeds)} test episodes with {name}")
            return collect(self.env, load(), seeds, name)

        refresh = partial(self._refresh_episodes, play, seeds) if reuse_replies else lambda _: play()
        return self.stages.episodes(f"test_{name}", self.path / "episodes" / f"{name}.jsonl", play, refresh)

    def _refresh_episodes(
        self, play: Callable[[], list[Trajectory]], seeds: Sequence[int], stored: list[Trajectory]
    ) -> list[Trajectory]:
        """Keep the `stored` replies if the current environment reproduces their scores, or else `play`."""
        current = regrade_trajectories(self.env, stored, seeds) or play()
        edits = self.folder.record.get("edits", [])
        if count_changed_scores(stored, current) and REGRADED_WARNING not in edits:
            self.folder.note(edits=[*edits, REGRADED_WARNING])
        return current

    def _about_decoding(self, sampled: dict[str, Path | None], models: list[str]) -> Report:
        """For the report: whose validity was enforced, or for one turn of free text, pass@k."""
        first = Episode.start(self.env, 0)
        if first.env.reply_schema() is not None:
            return {"constrained": models} if self.profile.decoding == "constrained" else {}
        if self.profile.recipe == "warm_start" or not first.step(Reply("")).done:
            return {}
        seeds = [seed for seed in self.get_test_seeds()[:SAMPLED_PROMPTS] for _ in range(SAMPLES)]

        def sample(name: str, adapter: Path | None) -> list[Trajectory]:
            say(f"Sampling {SAMPLES} replies to each of {len(seeds) // SAMPLES} test prompts with {name}")
            agent = self.stages.agent(adapter)
            torch.manual_seed(self.stages.seed)
            return collect(self.env, partial(agent, temperature=1.0), seeds, name)

        samples = {}
        for name, adapter in sampled.items():
            play = partial(sample, name, adapter)
            refresh = partial(self._refresh_episodes, play, seeds)
            file = self.path / "samples" / f"{name}.jsonl"
            samples[name] = self.stages.episodes(f"sample_{name}", file, play, refresh)
        right = full_marks([t.score for own in samples.values() for t in own if not is_unscored(t.turns)])
        return (
            {} if right is None else {"pass_at": {name: pass_at(own, right) for name, own in samples.items()}}
        )

    def _passed_teacher(self, log: list[dict[str, float]]) -> dict[str, float | None]:
        """Minutes from the start of the run to the first validation that beat the teacher's."""
        if self.profile.teacher not in scripted_names(self.env):
            return {}
        played = collect(self.env, scripted(self.env, self.profile.teacher), self.validation_seeds())
        bar = fmean(episode.score for episode in played)
        minutes = self.folder.record["minutes"]
        before = sum(
            minutes.get(stage, 0) for stage in ("self_play", "reward_model", "collect", "warm_start")
        )
        times = [
            round(before + row["seconds"] / 60, 1) for row in log if row.get("validation_score", 0) > bar
        ]
        return {"teacher_validation_score": bar, "minutes_to_pass_teacher": min(times, default=None)}
