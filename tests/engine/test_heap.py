import platform

import grpo_course as course
import pytest
from grpo_course.engine import heap


def test_sampling_hands_freed_memory_back_when_that_is_due_and_not_before(monkeypatch):
    agent, episode = (
        course.load_agent(course.get_profile("dry")),
        course.Episode.start(course.make_env("building"), 0),
    )
    calls = []
    monkeypatch.setattr(heap, "SECONDS", 10**6)
    monkeypatch.setattr(heap.HEAP, "release", calls.append)
    agent([episode])
    assert not calls
    heap.HEAP.trimmed -= heap.SECONDS
    agent([episode]), agent([episode])
    assert calls == [0]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_glibcs_own_function_is_found():
    assert heap.HEAP.release(0) in (0, 1)
