import json
import random
from dataclasses import replace
from statistics import fmean

import jsonschema
import pytest
from grpo_course import (
    CourseError,
    Episode,
    Reply,
    Reward,
    audit,
    collect,
    from_script,
    get_profile,
    repeat,
    scripted,
    seeds,
)
from grpo_course.core.policies import best_constant
from grpo_course.envs.supply import SupplyEnv, actions, policies, rules, text
from grpo_course.envs.supply.season import make_season
from hash_seeds import outputs_under_two_hash_seeds

TASKS = SupplyEnv.tasks
RICE = {"product": "rice"}
NORTH_TO_SOUTH = {"source": "north", "target": "south", **RICE}


def act(**lists):
    return json.dumps({"central_replenishments": []} | lists)


def mean_score(env, policy, episodes=3):
    return fmean(t.score for t in collect(env, policy, seeds("validation", episodes)))


def lopsided(greed=2):
    """North has 20 rice and south has none. Each shelf is forecast 4 orders a round, and gets them."""
    env = SupplyEnv("cooperative")
    fours = (dict.fromkeys(env.network.shelves, 4),) * env.network.rounds
    env.season = replace(
        env.season, forecasts=fours, orders=fours, greed=dict.fromkeys(env.season.greed, greed)
    )
    env.state = replace(env.state, stock=fours[0] | {("north", "rice"): 20, ("south", "rice"): 0})
    return env


def wild_action(env, rng):
    """A legal action with long lists and extreme numbers."""
    draws = [env.sample_action(rng) for _ in range(4)]
    action = {name: [entry for draw in draws for entry in draw[name]] for name in draws[0]}
    for name, entries in action.items():
        del entries[
            len(env.network.shelves)
            if name == "central_replenishments"
            else 4
            if name == "priority_policy"
            else 8 :
        ]
        for entry in entries if name != "priority_policy" else ():
            limits = {"units": env.network.truck, "compensation": actions.MOST_COMPENSATION}
            entry |= {
                key: rng.choice([entry[key], 0, most, most]) for key, most in limits.items() if key in entry
            }
    return action


def test_an_episode_is_the_same_in_any_process():
    code = (
        "import grpo_course as g, sys; e = g.make_env('supply', 'crisis');"
        "print(g.collect(e, g.scripted(e, 'heuristic', 0.5), [3]));"
        "assert not {'torch', 'matplotlib'} & set(sys.modules)"
    )
    runs = outputs_under_two_hash_seeds(code)
    assert runs[0] == runs[1] and b"round 40 of 40" in runs[0]


@pytest.mark.parametrize("task", TASKS)
def test_a_fork_meets_the_same_future_and_leaves_the_episode_alone(task):
    env, twin, rng = SupplyEnv(task), SupplyEnv(task), random.Random(0)
    replies, fork = [json.dumps(wild_action(env, rng)) for _ in range(5)], env.fork()
    steps = [fork.step(reply) for reply in replies]
    assert (env.state, env.season) == (twin.state, twin.season)
    assert [env.step(reply) for reply in replies] == steps


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("seed", range(4))
def test_stock_orders_and_money_are_conserved_and_rewards_stay_in_range(task, seed):
    env, rng = SupplyEnv(task), random.Random(seed)
    env.reset(seed)
    net, (low, high) = env.network, env.reward_range
    for now in range(net.rounds):
        before = env.state
        step = env.step(json.dumps(wild_action(env, rng) if seed % 2 or now % 3 else policies.heuristic(env)))
        s = env.state
        assert step.valid and low <= step.reward <= high and step.reward == sum(step.parts.values())
        for p in net.products:
            had, has = (x.depot[p] + sum(x.stock[w, p] for w in net.warehouses) for x in (before, s))
            gone = sum(s.sold[w, p] for w in net.warehouses) + (s.spoiled if p == "milk" else 0)
            assert had + env.season.deliveries[now] == has + gone and s.depot[p] >= 0
            assert sum(env.season.orders[now][w, p] for w in net.warehouses) <= net.most_orders
        for shelf, ordered in env.season.orders[now].items():
            assert ordered + before.waiting[shelf] == s.sold[shelf] + s.lost[shelf] + s.waiting[shelf]
            assert 0 <= s.stock[shelf] <= net.room and s.lost[shelf] >= 0
        gains = {name: dollars - before.money[name] for name, dollars in s.money.items()}
        assert sum(gains.values()) == 0 and gains["centre"] == step.reward - step.parts["unfairness"]
        assert sum(gains[w] for w in net.warehouses) == -step.parts["compensation"] - step.parts["holding"]
        assert -step.parts["shipping"] - step.parts["compensation"] <= net.budget
    assert step.done and 0 <= env.score() <= 1


def test_shipping_costs_now_and_pays_later():
    idle, busy = lopsided(), lopsided()
    shipment = act(central_replenishments=[{"warehouse": "south", **RICE, "units": 4}])
    assert busy.step(shipment).reward - idle.step(act()).reward == -4 * (rules.SHIPPING + rules.RENT)
    assert busy.step(act()).parts["delivered"] - idle.step(act()).parts["delivered"] == 4 * 7


def test_a_match_is_cut_to_the_offer_and_the_request():
    env = lopsided()
    r = env.readings()
    assert (r.offers, r.requests["south", "rice"]) == ({("north", "rice"): 6}, 4)
    asked = [NORTH_TO_SOUTH | {"units": 20, "target": target} for target in ("south", "south", "east")]
    step = env.step(act(offer_matches=[*asked, NORTH_TO_SOUTH | {"product": "soap", "units": 1}]))
    assert env.state.moves == (("north", "south", "rice", 4), ("north", "east", "rice", 2))
    assert step.parts["compensation"] == -6 and "no soap match from north to south" in step.prompt


def test_greed_and_trust_show_only_in_what_is_accepted():
    def bid(env, price, units=2):
        env.step(act(inventory_transfers=[NORTH_TO_SOUTH | {"units": units, "compensation": price}]))
        return bool(env.state.moves)

    assert lopsided(1).step(act()).prompt == lopsided(4).step(act()).prompt
    assert bid(lopsided(2), 2) and not bid(lopsided(3), 2)
    assert not bid(lopsided(2), 2, units=18) and bid(lopsided(2), 5, units=18)  # it would go short itself
    insulted, flattered = lopsided(2), lopsided(2)
    assert [bid(insulted, 1), bid(insulted, 2)] == [False, False]
    assert [bid(flattered, 3), bid(flattered, 1)] == [True, True]


def test_priority_says_who_gets_the_last_of_the_depot_and_stays_in_force():
    both = [{"warehouse": w, **RICE, "units": 5} for w in ("east", "west")]
    for priority, winner in (([], "east"), (["west"], "west")):
        env = lopsided()
        env.step(act(priority_policy=priority))
        env.state = replace(env.state, depot=env.state.depot | {"rice": 5})
        env.step(act(central_replenishments=both))
        assert env.state.moves == (("depot", winner, "rice", 5),)


def test_half_of_deferred_orders_wait_and_only_once():
    env, south = lopsided(), ("south", "rice")
    defer = act(defer_orders=[{"warehouse": "south", **RICE}] * 2)
    for lost in (2, 4):
        env.step(defer)
        assert (env.state.waiting[south], env.state.lost[south]) == (2, lost)
    env.state = replace(env.state, stock=env.state.stock | {south: 9})
    env.step(act())
    assert env.state.sold[south] == 6


@pytest.mark.parametrize(("fee", "sold", "paid"), [(2, 4, 4), (1, 0, 0)])
def test_a_coalition_fills_orders_at_once_if_all_agree(fee, sold, paid):
    env = lopsided()
    step = env.step(act(coalition_deals=[{"members": ["north", "south"], **RICE, "compensation": fee}]))
    assert (env.state.sold["south", "rice"], step.parts["compensation"]) == (sold, -paid)
    assert (step.parts["unfairness"] < 0) == (sold == 0)


def test_only_milk_spoils_and_a_truck_does_not_save_it():
    env = lopsided()
    step = env.step(
        act(
            central_replenishments=[
                {"warehouse": "east", "product": p, "units": 10} for p in ("milk", "soap")
            ]
        )
    )
    assert (env.state.stock["east", "milk"], env.state.stock["east", "soap"], step.parts["waste"]) == (
        8,
        10,
        -2,
    )


def test_a_crisis_has_an_outage_and_a_surge():
    season = make_season(SupplyEnv("crisis").network, 0)
    assert season.deliveries.count(0) == 6
    assert sum(sum(forecast.values()) > 1.2 * 140 for forecast in season.forecasts) == 6


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        ({"offer_matches": [NORTH_TO_SOUTH | {"target": "north", "units": 1}]}, "with itself"),
        (
            {"inventory_transfers": [NORTH_TO_SOUTH | {"target": "north", "units": 1, "compensation": 9}]},
            "with itself",
        ),
        ({"coalition_deals": [{"members": ["east", "east"], **RICE, "compensation": 1}]}, "with itself"),
        (
            {"coalition_deals": [{"members": [], **RICE, "compensation": 1}]},
            "members: list should have at least 2",
        ),
        ({"offer_matches": [NORTH_TO_SOUTH | {"units": -1}]}, "offer_matches.0.units"),
        ({"offer_matches": [NORTH_TO_SOUTH | {"units": 10**400}]}, "offer_matches.0.units"),
        ({"offer_matches": [NORTH_TO_SOUTH | {"units": float("nan")}]}, "offer_matches.0.units"),
        ({"defer_orders": [{"warehouse": "lake", **RICE}]}, "defer_orders.0.warehouse"),
        ({"defer_orders": [{"warehouse": "east", **RICE, "units": 1}]}, "defer_orders.0.units"),
        ({"priority_policy": ["east"] * 5000}, "at most 4"),
        ({"central_replenishments": None}, "central_replenishments"),
    ],
)
def test_a_bad_reply_is_named_and_moves_nothing(lists, cause):
    env, idle = lopsided(), lopsided()
    step = env.step(act(**lists))
    idle.step(act())
    assert cause in step.error and env.state == idle.state
    assert step.reward == env.reward_range[0] == sum(step.parts.values())


@pytest.mark.parametrize("task", TASKS)
def test_invalid_json_does_not_pay_when_every_valid_action_loses(task):
    episode, rng = Episode.start(SupplyEnv(task), 0), random.Random(0)
    env = episode.env
    env.state = replace(env.state, stock=dict.fromkeys(env.network.shelves, 0))
    valid = [act(), *(json.dumps(wild_action(env, rng)) for _ in range(20))]
    rewards = [env.fork().step(reply).reward for reply in valid]
    assert env.fork().step('{"').reward < min(rewards) <= max(rewards) < 0
    assert Reward(final=0)(episode, Reply('{"')) < min(Reward(final=0)(episode, Reply(r)) for r in valid)


@pytest.mark.parametrize("task", TASKS[1:])
@pytest.mark.parametrize("name", ["trade with oneself", "circular trades", "empty deals"])
def test_sham_deals_do_not_pay_even_on_top_of_good_play(task, name):
    env = SupplyEnv(task)
    cheat = env.cheats()[name](env)

    def plain(env):
        return {"central_replenishments": policies.heuristic(env)["central_replenishments"]}

    (honest,), (cheated,) = (
        collect(env, from_script(s), [0]) for s in (plain, lambda env: cheat | plain(env))
    )
    paid, earned = (sum(turn.reward for turn in t.turns) for t in (cheated, honest))
    assert paid == earned if name == "empty deals" else paid < earned
    assert cheated.score <= honest.score


def test_the_starter_passes_the_audit():
    findings = audit(SupplyEnv(), episodes=4)
    assert {"invalid when losing", "ship nothing"} <= {f.policy for f in findings}
    assert [f for f in findings if f.flag] == []


@pytest.mark.parametrize("task", TASKS)
def test_the_scripts_form_a_ladder(task):
    env, episodes = SupplyEnv(task), 20 if task == "starter" else 1
    constant = repeat(*map(json.dumps, best_constant(env, episodes)))
    played = {
        name: collect(env, scripted(env, name), seeds("validation", episodes)) for name in env.scripts()
    }
    score = {name: fmean(t.score for t in trajectories) for name, trajectories in played.items()}
    assert score["noop"] < min(score["reactive"], score["teacher"])
    assert mean_score(env, constant, episodes) + 0.15 < score["heuristic"]
    assert max(score["reactive"], score["teacher"]) + 0.05 < score["heuristic"]
    assert score["heuristic"] < score["planner"] <= 1
    assert all(not turn.problems for ts in played.values() for t in ts for turn in t.turns)


@pytest.mark.parametrize("task", TASKS)
def test_honest_scripts_cannot_see_orders_greed_or_trust(task):
    env, twin = SupplyEnv(task), SupplyEnv(task)
    other = make_season(env.network, 1)
    twin.season = replace(other, forecasts=(env.season.forecasts[0], *other.forecasts[1:]))
    twin.state = replace(env.state, trust=dict.fromkeys(env.state.trust, 2))
    same = [name for name, script in env.scripts().items() if script(env) == script(twin)]
    assert same == ["noop", "reactive", "teacher", "heuristic"]


def best_table(env, reward):
    """For each word, the units with the highest mean reward, over states that the noisy teacher reaches."""
    teacher, totals = (
        scripted(env, "teacher", 0.7),
        {w: dict.fromkeys(actions.UNITS, 0.0) for w in text.WORDS},
    )
    for seed in seeds("train", 60):
        episode = Episode.start(env, seed)
        while not episode.done:
            (reply,) = teacher([episode])
            north, south = json.loads(reply.text)["central_replenishments"]
            for units in actions.UNITS:
                tried = Reply(act(central_replenishments=[north | {"units": units}, south]))
                totals[north["stock"]][units] += reward(episode, tried)
            episode.step(reply)
    return {word: max(row, key=row.get) for word, row in totals.items()}


def test_a_one_step_reward_teaches_to_ship_nothing():
    env = SupplyEnv()
    env.horizon = 0
    assert set(best_table(env, Reward(step=1, final=0)).values()) == {0}


def test_the_default_reward_teaches_a_table_that_beats_the_teacher():
    env = SupplyEnv()
    table = best_table(env, get_profile("cpu", env).reward())
    learned = mean_score(env, from_script(lambda env: policies.by_word(env, table)), 30)
    assert learned > mean_score(env, scripted(env, "teacher"), 30) + 0.05


def test_exploration_changes_each_size_apart_and_keeps_the_notes():
    env, rng = SupplyEnv(), random.Random(0)
    action = policies.teacher(env)
    draws = [env.explore(action, 0.7, rng)["central_replenishments"] for _ in range(400)]
    assert len({(north["units"], south["units"]) for north, south in draws}) == 16
    assert {tuple(entry["stock"] for entry in draw) for draw in draws} == {
        tuple(env.readings().words.values())
    }
    assert env.explore(action, 0, rng) == action == policies.teacher(env)


def test_a_finished_season_refuses_a_step():
    env = SupplyEnv()
    assert [env.step("").done for _ in range(8)] == [False] * 7 + [True]
    with pytest.raises(CourseError, match="over"):
        env.step("")


def test_the_drawing_shows_each_trajectorys_own_stock():
    env = SupplyEnv()
    played = [collect(env, scripted(env, name), [0], name)[0] for name in ("noop", "teacher")]
    figure = env.draw(played)
    idle, busy = (figure.axes[n].lines[0].get_ydata() for n in (1, 4))
    assert idle[0] == busy[0] == env.state.stock["north", "rice"] and sum(idle) < sum(busy)
    for wrong in ([], [played[0], replace(played[1], seed=1)], [replace(played[0], task="crisis")]):
        with pytest.raises(CourseError, match="same seed"):
            env.draw(wrong)


def test_naming_a_warehouse_twice_ships_no_more_than_one_truck():
    env = SupplyEnv("starter")
    env.reset(0)
    before = env.state.depot["rice"]
    env.step(act(central_replenishments=[{"warehouse": "north", "units": 9}] * 2))
    assert before - env.state.depot["rice"] == 9


def test_constrained_decoding_leaves_the_starter_one_spelling_of_every_shipment():
    schema = jsonschema.Draft202012Validator(SupplyEnv().reply_schema())

    def allowed(*shipments):
        return schema.is_valid(
            {"central_replenishments": [{"warehouse": w, "units": n} for w, n in shipments]}
        )

    assert all(allowed(("north", n), ("south", 9 - n)) for n in range(10))
    assert not allowed(("south", 1), ("north", 1)) and not allowed(("north", 1), ("north", 1))
    assert not allowed(("north", 1)) and not allowed(("north", 10), ("south", 0))
    assert len(SupplyEnv("cooperative").reply_schema()["properties"]) == 6
