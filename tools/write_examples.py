"""Write examples/train_*.py: the script that `export --script` gives for each environment's recorded run."""

from pathlib import Path

from grpo_course.envs import BUILT_IN
from grpo_course.envs.sources import Source
from grpo_course.exports.finished import FinishedRun
from grpo_course.exports.script.export import trained_by
from grpo_course.exports.script.model_facts import ModelFacts
from grpo_course.exports.script.plan import plan_script

ROOT = Path(__file__).parents[1]


def example(name: str) -> tuple[Path, str]:
    """The recorded runs' model needs nothing special, so this takes no download."""
    file = ROOT / "examples" / f"train_{name}.py"
    run = FinishedRun(ROOT / "assets" / "runs" / name)
    source = Source.of_run(run.record)
    return file, plan_script(trained_by(run, source, source.make()), ModelFacts(), file).text


if __name__ == "__main__":
    for file, text in map(example, BUILT_IN):
        file.write_text(text, encoding="utf-8")
