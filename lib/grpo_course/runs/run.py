"""The stages of a run, in order. Each is skipped if its output is there, or resumes if it was begun."""

import json
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from grpo_course.checks.pace import TRIAL_STEPS, measure_pace
from grpo_course.checks.preflight import preflight
from grpo_course.checks.signal import check_signal
from grpo_course.core.agent import Agent
from grpo_course.core.demonstrations import choose_teachers, demonstrate, to_examples
from grpo_course.core.env import Env
from grpo_course.core.episodes import Trajectory
from grpo_course.core.evaluation import Report
from grpo_course.core.forks import validate_forks
from grpo_course.core.holdout import remove_test_transcripts
from grpo_course.core.imitation import warm_start
from grpo_course.core.policies import BEST_SAMPLED, can_sample
from grpo_course.engine import processes
from grpo_course.engine.weights import State, copy_weights, set_weights
from grpo_course.models.agents import load_agent
from grpo_course.reward_models.labelled_states import LabelledState, load_states, save_states
from grpo_course.reward_models.learned import RewardModel
from grpo_course.runs.completion_limit import fit_completion_limit
from grpo_course.runs.final_test import FinalTest
from grpo_course.runs.identity import dependencies, reconcile
from grpo_course.runs.inputs import check_inputs, own_states
from grpo_course.runs.lengthening import at_its_old_length, lengthen
from grpo_course.runs.reward_stages import fit_beside_control, gather_states
from grpo_course.runs.stages import Stages
from grpo_course.runs.validation import Validation
from grpo_course.settings.profiles import Profile
from grpo_course.settings.trl_options import OPTIMISER, TRACKING, idle_note, only
from grpo_course.storage.logs import load_log, write_log
from grpo_course.storage.run_folder import RunFolder, as_begun
from grpo_course.storage.sampled_replies import load_sampled_prompts
from grpo_course.storage.transcripts import as_written, load_transcripts
from grpo_course.support.errors import CourseError
from grpo_course.training.loop import train
from grpo_course.training.objective import training_reward
from grpo_course.views.monitor import Monitor, progress, say


class Run:
    """Collect, warm-start, train, evaluate and plot. Calling a stage first does any that it needs."""

    _announced: dict[str, str] | None = None  # the back end, which is said once

    def __init__(
        self, env: Env, profile: Profile, folder: str | Path, seed: int = 0, accept_changes: bool = False
    ) -> None:
        env = validate_forks(env)
        profile = as_begun(folder, profile)
        check_inputs(env, profile, seed)
        if not Path(folder, "run.json").exists():  # a stored run keeps its limit
            profile = fit_completion_limit(env, profile)
        self.teachers = {} if profile.transcripts or env.live else choose_teachers(env, profile.teachers())
        self.own_states = own_states(profile)
        self.seed = seed
        depends_on = dependencies(env, profile)
        self.folder = RunFolder.open(folder, env.name, env.task, at_its_old_length(folder, profile), seed)
        reconcile(self.folder, depends_on, accept_changes)
        lengthen(self.folder, profile)
        self.env = self.folder.as_met(env)
        self.profile = profile
        self.path = self.folder.path
        self.stages = Stages(self.folder, seed)
        if env.made_from:  # for `chat` and the exports, which have only the folder to go by
            source = json.loads(json.dumps({**env.made_from, "task": env.task}, default=repr))
            with self.folder.locked():
                if self.folder.record.get("source") != source:
                    self.folder.note(source=source)

    @property
    def _test(self) -> FinalTest:
        return FinalTest(self.stages, self.training_env)

    @property
    def has_grpo(self) -> bool:
        return bool(self.profile.steps or self.profile.minutes)

    @cached_property
    def training_env(self) -> Env:
        """Where GRPO and the test take place: the environment, or the states that a user brought."""
        if not self.own_states:
            return self.env
        model = RewardModel.load(self.reward_model(), self.profile.device)
        prompts = [f"You are {row.power}.\n{row.state_text}" for row in self.own_states]
        return self.folder.as_met(self.env.on_states(prompts, lambda p, reply: model.score([p], [reply])[0]))

    @property
    def arena(self) -> Env:
        """Version 0.1's name for `training_env`."""
        return self.training_env

    def states(self) -> list[LabelledState]:
        """What the reward model learns from: self-play, or the profile's states file."""
        file = self.path / "states.jsonl"
        with self.stages.stage("self_play", file) as needed:
            if needed:
                save_states(gather_states(self.env, self.profile), file)
        return load_states(file)

    def reward_model(self) -> Path:
        """The profile's reward model, or one that is trained here, beside a control that sees no state."""
        if self.profile.reward_model:
            return Path(self.profile.reward_model)
        rows = self.states()
        folder = self.path / "reward_model"
        with self.stages.stage("reward_model", folder) as needed:
            if needed:
                model, found = fit_beside_control(rows, self.profile, self.seed)
                self.folder.note(**found)
                model.save(folder)
        return folder

    def collect(self) -> list[Trajectory]:
        """The teacher's noisy play on train seeds. Its rewards are a script's, and reach no log or report."""
        file = self.path / "trajectories.jsonl"
        if not self.teachers:
            return self._training_transcripts if self.profile.transcripts else []
        return self.stages.episodes("collect", file, self._demonstrate)

    @cached_property
    def _training_transcripts(self) -> list[Trajectory]:
        """The user's transcripts, without those that contain a test case."""
        transcripts = load_transcripts(self.profile.transcripts)
        with self.folder.locked():
            if self.folder.has_trained and "excluded_transcripts" not in self.folder.record:
                return transcripts  # a stored run that began its warm start on all of them
            test = self._test
            kept = remove_test_transcripts(test.env, transcripts, test.get_test_seeds())
            self.folder.note(excluded_transcripts=len(transcripts) - len(kept))
        return kept

    def _demonstrate(self) -> list[Trajectory]:
        if BEST_SAMPLED in self.teachers:
            say(f"{self.env.name} has no teacher, so we imitate the best of sampled actions.")
        episodes, curriculum = self.profile.warm_episodes, self.profile.curriculum
        return demonstrate(self.env, self.teachers, self._noise, self.seed, episodes, curriculum)

    @property
    def _noise(self) -> float:
        """Noise draws other actions, which free text has no way to do."""
        return self.profile.noise if can_sample(self.env) else 0.0

    def warm_start(self) -> Path:
        """Imitate the collected trajectories. Returns the adapter's folder.

        To call this before anything is trained is to ask for the `warm_start` recipe.
        """
        with self.folder.locked():
            if not (self.folder.has_trained or "warm_steps" in self.profile.named or self.env.live):
                self.profile = self.profile.following("warm_start")
                if self.profile != self.folder.profile:
                    self.folder.start_again()
                    self.folder.use(self.profile)
        return self._start()

    def _start(self) -> Path:
        """The adapter that GRPO begins from. Without a warm start, it is one that changes nothing."""
        folder = self.path / "warm_start"
        played = self.collect() if self.profile.warm_starts else []
        with self.stages.stage("warm_start", folder) as needed:
            if needed:
                begun = Path(self.profile.warm_from) if self.profile.warm_from else None
                agent = self._load("warm_start", self.profile, begun)
                if played:
                    self._imitate("warm_start", agent, self.seed, None)
                else:
                    if self.profile.warm_starts:
                        say("There is nothing to imitate, so GRPO starts from the model as it is.")
                    agent.save(folder)
        return folder

    def train(self) -> Path:
        """GRPO. The adapter saved is the last step's: validation picks nothing."""
        return self._reinforce("grpo", "trained", self.profile)

    def rejection_sampling(self) -> Path:
        """A control: from the same start, spend GRPO's time on imitating the best reply of each group."""
        if not self.has_grpo:
            raise CourseError("The rejection-sampling control needs GRPO steps to match.")
        profile = self.profile.but(minutes=self._grpo_seconds() / 60, trl=only(OPTIMISER, self.profile.trl))
        return self._reinforce("rejection_sampling", "rejection_sampling", profile)

    def imitate(self) -> Path:
        """A control: from the same start, spend GRPO's time on imitating the teacher."""
        if not (self.has_grpo and self.collect()):
            raise CourseError("The imitation control needs GRPO steps to match, and something to imitate.")
        seconds = self._grpo_seconds()
        with self.stages.stage("imitation", self.path / "imitation") as needed:
            if needed:
                agent = self._load("imitation", self.profile, self.path / "warm_start")
                self._imitate("imitation", agent, self.seed + 1, seconds)
        return self.path / "imitation"

    def evaluate(self, imitation: bool = False, rejection_sampling: bool = False) -> Report:
        """Play every policy on the same test seeds, and write `report.json` and `report.png`."""
        trained = {"trained": self.train()} if self.has_grpo else {}
        adapters: dict[str, Path | None] = {"base": None, "warm_start": self._start()}
        if imitation or (self.path / "imitation").exists():
            adapters["imitation"] = self.imitate()
        if rejection_sampling or (self.path / "rejection_sampling").exists():
            adapters["rejection_sampling"] = self.rejection_sampling()
        adapters |= trained
        return self._test.report(adapters, self._had_warm_start, self._load_training_prompts())

    def _load_training_prompts(self) -> set[str] | None:
        """Return the prompts of GRPO and the warm start, or None if the run stored no sampled replies."""
        if not (prompts := load_sampled_prompts(self.path)):
            return None
        imitated = self.collect() if self.profile.warm_starts else []
        return prompts | {turn.prompt for trajectory in imitated for turn in trajectory.turns}

    @property
    def _had_warm_start(self) -> bool:
        return bool(
            self.profile.warm_from
            or (self.profile.warm_steps and (self.teachers or self.profile.transcripts))
        )

    def _reinforce(self, stage: str, name: str, profile: Profile) -> Path:
        judge = str(self.reward_model()) if profile.learned_weight else ""
        profile = profile.but(reward_model=judge)
        is_control = stage != "grpo"
        if self._had_warm_start:  # so that no time goes on a warm start for a task with no signal
            self._check_signal(profile, None)
        start = self._start()
        training_env = self.training_env
        with self.stages.stage(stage, self.path / name) as needed:
            if needed:
                profile = profile if is_control else self._fitted(profile, start)
                agent = self._load(stage, profile, start)
                (checkpoints, resume) = self.stages.checkpoints(stage)
                self._check_signal(profile, agent)
                if note := idle_note(profile.trl):
                    say(note)
                watch = Validation(agent, training_env, self._test.validation_seeds(), first=not resume)
                if not is_control:
                    _call_helpers(agent, self.seed, resume)
                folder = None if is_control else self.path
                earlier = resume["log"] if resume else []
                label = stage if is_control else "GRPO"
                with Monitor(profile.steps, folder, earlier, 60 * profile.minutes, label) as monitor:
                    log = train(
                        agent,
                        training_env,
                        None,
                        self.seed,
                        lambda row: monitor(watch(row)),
                        resume,
                        checkpoints.save,
                        imitate_best=is_control,
                        folder=folder,
                    )
                if is_control:
                    write_log(self.path / f"{name}_log.csv", log)
                else:
                    self.folder.note(warnings=monitor.warnings, processes=processes.count())
                agent.save(self.path / name)
        return self.path / name

    def _check_signal(self, profile: Profile, agent: Agent | None) -> None:
        """Once for each run. With nothing to learn from, a new one stops, and one that has begun warns."""
        with self.folder.locked():
            done = "signal" in self.folder.record or (self.path / "trained").exists()
            if done or profile.signal_check == "off" or (agent is None and not can_sample(self.training_env)):
                return
            signal = check_signal(self.training_env, profile, training_reward(profile), agent)
            begun = (self.path / "checkpoints").exists() or int(self.folder.record["version"]) == 1
            if signal.cure and profile.signal_check == "stop" and not begun:
                raise CourseError(f"There is no signal to learn from: {signal} To go on anyway, add --force.")
            say(f"{'Warning. There is no signal to learn from' if signal.cure else 'Signal'}: {signal}")
            self.folder.note(signal=str(signal))
            if agent:  # a resumed run skips this check, and must find the engine just as this one does
                agent.engine = agent.new_engine()

    def _grpo_seconds(self) -> float:
        self.train()
        return load_log(self.path)[-1]["seconds"]

    def _load(self, stage: str, profile: Profile, adapter: Path | None = None) -> Agent:
        """A model to train: checked against the task and the memory, with its back end said and recorded."""
        agent = self.stages.agent(adapter, profile)
        preflight(agent, self.env, self.collect() if self.profile.warm_starts else [])
        computation = agent.engine.computation
        used = asdict(agent.backend) | {"computation": computation}
        if used != self._announced:
            say(f"Back end {agent.backend}. Computation: {computation}.")
        self._announced = used
        backends = self.folder.record.get("backends", {}) | {stage: used}
        self.folder.note(backends=backends, precision=agent.engine.precision)
        return agent

    def _fitted(self, profile: Profile, start: Path) -> Profile:
        """With `minutes`, time a few steps once and record how many fit. A resumed run keeps that number."""
        if not profile.minutes or profile.trains_directly:  # that trainer goes by the clock
            return profile
        if "fitted" not in self.folder.record:
            untracked = {name: value for name, value in profile.trl.items() if name not in TRACKING}
            agent = self._load("grpo", profile.but(steps=TRIAL_STEPS, trl=untracked), start)
            _call_helpers(agent, 0, None)
            pace = measure_pace(agent, self.training_env)
            self.folder.note(fitted={"steps": pace.steps_in(self.profile), "seconds": asdict(pace)})
        say(f"{self.folder.record['fitted']['steps']} steps fit in {self.profile.minutes:g} minutes.")
        return profile.but(steps=self.folder.record["fitted"]["steps"])

    def _imitate(self, name: str, agent: Agent, seed: int, seconds: float | None) -> None:
        played = self.collect()
        examples = (
            to_examples(self.env, played, self._noise) if self.teachers else as_written(self.env, played)
        )
        (checkpoints, resume) = self.stages.checkpoints(name)
        unit = "step" if seconds is None else "seconds"
        with progress(
            name, seconds or self.profile.warm_steps, resume["log"][-1][unit] if resume else 0
        ) as bar:

            def show(row: dict[str, float]) -> None:
                bar.set_postfix_str(f"loss {row['loss']:.2f}", refresh=False)
                bar.update(min(bar.total, row[unit]) - bar.n)

            log = warm_start(agent, examples, seed, seconds, show, resume, checkpoints.save)
        write_log(self.path / f"{name}_log.csv", log)
        agent.save(self.path / name)


def _call_helpers(agent: Agent, seed: int, resume: State | None) -> None:
    if processes.count() > 1:
        processes.share((agent.profile, agent.backend.is_four_bit, copy_weights(agent.model), seed, resume))


def help_first_process(env: Env) -> None:
    """What every other process of a run does: take a share of GRPO's steps, until there are none."""
    while job := processes.share():
        profile, is_four_bit, weights, seed, resume = job
        agent = load_agent(profile, prefer_four_bit=is_four_bit)
        set_weights(agent.model, weights)
        train(agent, env, seed=seed, resume=resume)
