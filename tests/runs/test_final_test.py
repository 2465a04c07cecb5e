"""How many episodes a run is tested and validated on."""

import grpo_course as course
import pytest
from toy import Lamp


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({"test_episodes": 500}, 50),
        ({"test_episodes": 20}, 6),
        ({"test_episodes": 500, "validation_episodes": 3}, 3),
        ({"test_episodes": 500, "recipe": "warm_start"}, 6),
    ],
)
def test_validation_is_a_tenth_of_a_named_test_under_the_direct_recipe(changes, count, tmp_path):
    run = course.Run(Lamp(), course.get_profile("cpu", **changes), tmp_path / "run")
    assert len(run._test.validation_seeds()) == count
