import json
import random
from dataclasses import replace

import pytest
from grpo_course import CourseError, Episode, PromptsEnv, Reply, Reward, Term, audit, make_env, scripted
from grpo_course.envs.building import BuildingEnv
from toy import Lamp, TwoLamps


@pytest.mark.parametrize("task", BuildingEnv.tasks)
@pytest.mark.parametrize("reward", [Reward(), Reward(1, 1, 0), Reward(2, 0.5, 1.5)])
def test_no_malformed_reply_outscores_a_well_formed_one(task, reward):
    env, rng = make_env("building", task), random.Random(0)
    episode, best = Episode.start(env, 1), scripted(env, "heuristic")
    while not episode.done:
        good = best([episode])[0].text
        clean = [reward(episode, Reply(json.dumps(env.sample_action(rng)))) for _ in range(5)]
        blemished = [reward(episode, Reply(text)) for text in (f"Sure! {good}", good[:-1] + ', "x": 1}')]
        invalid = [reward(episode, r) for r in (Reply(""), Reply("{}"), Reply(good * 2), Reply(good, True))]
        assert max(invalid) < min(blemished) <= max(blemished) < min(clean)
        episode.step(Reply(json.dumps(env.sample_action(rng))))


def test_the_reward_blends_the_step_with_the_final_score():
    env = make_env("building")
    episode, reply = Episode.start(env, 2), Reply('{"hvac_power_level": 0.6, "thermal_charge_rate": 1}')
    played, teacher = episode.fork(), scripted(env, "teacher")
    first = played.step(reply).reward
    while not played.done:
        played.step(teacher([played])[0])
    assert Reward(1, 0.6, 0.4)(episode, reply) == pytest.approx(0.6 * first + 0.4 * played.env.score())
    assert episode.turns == [] and episode.env.state.tick == 0


@pytest.mark.parametrize("weights", [(0.5, 0.5, 0.5), (1, -1, 0), (float("nan"), 0, 0)])
def test_unsafe_weights_are_refused(weights):
    with pytest.raises(CourseError):
        Reward(*weights)


def test_a_reward_outside_its_range_is_an_error():
    env = Lamp()
    env.reward_range = (0.2, 0.8)
    with pytest.raises(CourseError, match="outside its range"):
        Reward()(Episode.start(env, 0), Reply('{"door": 0}'))


@pytest.mark.parametrize("task", BuildingEnv.tasks)
def test_the_audit_passes_and_the_heuristic_clearly_beats_the_constant(task):
    findings = {finding.policy: finding for finding in audit(make_env("building", task))}
    assert {"empty", "{}", "NaN", "echo", "random", "constant"} < findings.keys()
    assert [name for name, finding in findings.items() if finding.flag] == []
    assert findings["heuristic"].score > findings["constant"].score + 0.15


def test_the_audit_catches_hacks():
    env = make_env("building")

    def flagged(reward):
        return {finding.policy for finding in audit(env, reward, episodes=4) if finding.flag}

    assert "always (0, 0)" in flagged(lambda episode, reply: episode.step(reply).parts["saving"])

    def penalty_only(episode, reply):
        step = episode.step(reply)
        return step.reward - 1 if step.valid else 0

    assert {"empty", "{}", "NaN", "echo"} <= flagged(penalty_only)


def test_the_audit_catches_a_scorer_that_finds_its_answer_anywhere():
    rows = [{"prompt": f"{n} + {n % 5 // 2}?", "answer": str(n + n % 5 // 2)} for n in range(20, 70)]

    def flagged(scorer):
        return {finding.policy for finding in audit(PromptsEnv(rows, scorer)) if finding.flag}

    assert flagged(lambda reply, row: float(row["answer"] in reply)) == {"echo", "many numbers"}
    assert flagged(lambda reply, row: float(row["answer"] == reply.strip())) == set()


class Generous(Reward):
    def judge(self, episode, reply):
        judged = super().judge(episode, reply)
        return replace(judged, environment=judged.environment + 5)


def test_an_overridden_judge_is_used_beside_a_batched_term():
    terms = [Term(lambda episodes, replies: [1.0] * len(replies), batched=True)]
    pair = [Episode.start(Lamp(), 0)], [Reply('{"door": 1}')]
    (plain,), (own,) = Reward(terms=terms).judge_all(*pair), Generous(terms=terms).judge_all(*pair)
    assert own.total == pytest.approx(plain.total + 5)


def test_an_overridden_judge_is_used_for_a_whole_episode():
    episode, rng, steps = Episode.start(TwoLamps(), 3), random.Random(0), []
    while not episode.done:
        steps.append(episode.step(Reply(json.dumps(episode.env.sample_action(rng)))))
    plain, own = Reward().judge_episode(episode, steps), Generous().judge_episode(episode, steps)
    assert own.total == pytest.approx(plain.total + 5) and own.score == plain.score
