"""An episode is made from a seed. Three ranges of seeds keep training, tuning and the test apart."""

from grpo_course.support.errors import CourseError

SPLITS = {
    "train": range(1_000_000),
    "validation": range(1_000_000, 2_000_000),
    "test": range(2_000_000, 3_000_000),
}


def seeds(split: str, count: int) -> range:
    """The first `count` seeds of a split. Splits never overlap: tune on validation, report on test."""
    if split not in SPLITS:
        raise CourseError(f"Unknown split {split!r}. Choose from: {', '.join(SPLITS)}.")
    if not 1 <= count <= len(SPLITS[split]):
        raise CourseError(f"The number of episodes must be from 1 to {len(SPLITS[split]):,}, not {count}.")
    return SPLITS[split][:count]
