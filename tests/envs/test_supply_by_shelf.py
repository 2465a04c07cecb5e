import json
import random
from pathlib import Path

import grpo_course as course
import pytest
from grpo_course.envs.supply.actions import MOST_DEALS

EXAMPLE = f"{Path(__file__).parents[2]}/examples/supply_by_shelf.py:ByShelf"


def say(units, deal="none"):
    return json.dumps({"units": units, "deal": deal})


@pytest.mark.parametrize("task", ["starter", "cooperative"])
def test_a_season_by_shelf_earns_what_the_same_orders_earn_in_the_network(task):
    split, whole = course.make_env(EXAMPLE, task), course.make_env("supply", task)
    split.reset(3), whole.reset(3)
    rng = random.Random(0)
    for _ in range(whole.network.rounds):
        orders = {"central_replenishments": []}
        for number, (warehouse, product) in enumerate(whole.network.shelves):
            shelf = {"warehouse": warehouse} | ({"product": product} if whole.network.deals else {})
            units, deferred = rng.randint(2, 5), whole.network.deals and number % 2
            orders["central_replenishments"].append(shelf | {"units": units})
            if deferred:
                orders.setdefault("defer_orders", []).append(shelf)
            step = split.step(say(units, "defer" if deferred else "none"))
        played = whole.step(json.dumps(orders))
        assert played.valid and (step.reward, step.done) == (played.reward, played.done)
    assert split.score() == whole.score() > 0


def test_a_deal_closes_when_its_list_is_full_and_the_round_is_still_played():
    env = course.make_env(EXAMPLE, "cooperative")
    env.reset(0)
    steps = [env.step(say(3, "pool")) for _ in range(MOST_DEALS)]
    assert env.reply_schema()["properties"]["deal"]["enum"] == ["none", "defer"]
    steps += [env.step(say(3, "pool")) for _ in env.shelves[MOST_DEALS:]]
    assert [step.valid for step in steps] == [True] * MOST_DEALS + [False] * MOST_DEALS
    assert len(env.supply.state.news) == MOST_DEALS and env.supply.state.parts["delivered"] > 0


def test_a_fork_in_the_middle_of_a_round_leaves_the_original_alone():
    env, untouched = (course.make_env(EXAMPLE, "starter") for _ in range(2))
    for own in (env, untouched):
        own.reset(1)
        own.step(say(4))
    fork = env.fork()
    for _ in range(3):
        fork.step(say(9))
    assert [env.step(say(2)) for _ in range(3)] == [untouched.step(say(2)) for _ in range(3)]


def test_constant_is_as_strong_as_in_the_network():
    envs = course.make_env(EXAMPLE, "starter"), course.make_env("supply")
    split, whole = (course.collect(e, course.scripted(e, "constant"), course.seeds("test", 5)) for e in envs)
    assert [season.score for season in split] == [season.score for season in whole]
