from grpo_course.engine.fast.drafts import Drafter

END = 0
KEY = [20, 21, 22, 23, 24, 25]


def taught(*replies):
    drafter = Drafter()
    for reply in replies:
        drafter.learn(reply)
    return drafter


def test_a_draft_follows_what_was_said_long_before():
    drafter = taught(*[[1, *KEY, 11, END], [2, *KEY, 12, END]] * 5)
    assert drafter.draft([1], 99, {END}, rows=8) == [*KEY, 11]
    assert drafter.draft([2], 99, {END}, rows=8) == [*KEY, 12]
    assert drafter.draft([2], 3, {END}, rows=8) == KEY[:3]


def test_only_a_small_batch_takes_a_guess_at_long_odds():
    drafter = taught(*[[*KEY, last, END] for last in (1, 2, 3)] * 5)
    assert drafter.draft([], 99, {END}, rows=1) == [*KEY, 1]
    assert drafter.draft([], 99, {END}, rows=32) == KEY


def test_a_token_seen_once_is_no_ground_for_a_large_batch():
    drafter = taught([5, 6, 7, END])
    assert drafter.draft([9, 6], 99, {END}, rows=16) == []
    assert drafter.draft([9, 8], 99, {END}, rows=1) == []


def test_a_restored_drafter_gives_the_same_drafts():
    drafter, restored = taught([*KEY, 2, END], [*KEY, 1, END]), Drafter()
    restored.load_state_dict(drafter.state_dict())
    assert restored.draft([], 99, {END}) == drafter.draft([], 99, {END}) == [*KEY, 2]
