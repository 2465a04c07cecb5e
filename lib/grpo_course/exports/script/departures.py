"""Where a script differs from the run that it came from. These go in its header, so no user's text may."""

from collections.abc import Mapping
from typing import Any

from grpo_course.settings.profiles import Profile


def departures(profile: Profile, plan: Mapping[str, Any]) -> list[str]:
    is_env = "source" in plan
    by_state = is_env and not plan["whole_episodes"]
    found = {
        "The run's optimiser whitened the LoRA inputs. Where prompts differ only in a few numbers, this "
        "script needs far more steps, and may settle on one constant reply.": (
            profile.whitening and plan["constrained"] and not profile.full_finetuning
        ),
        "The run had a pull that kept its entropy up. If frac_reward_zero_std nears 1 too soon, raise beta "
        "or entropy_coef.": profile.exploration > 0,
        "The learning rate falls from the start, where the run's held level for the first half.": (
            profile.trains_directly and "lr_scheduler_type" not in profile.trl
        ),
        "TRL scales advantages by the spread of the batch's rewards, and the run by that of their leads.": (
            profile.trains_directly and profile.trl.get("scale_rewards", "batch") == "batch"
        ),
        "Every step takes as many prompts, where the run took fewer while its replies were long.": (
            profile.trains_directly and not plan["constrained"]
        ),
        "The loss skips forced tokens, but its odds are not renormalised over the allowed ones.": (
            plan["constrained"]
        ),
        "The warm start is plain SFT on sampled replies. The run's was balanced by action and used the "
        "teacher's own odds, which teaches more in as many steps.": plan["teachers"],
        "It starts from the weights that the run's warm start ended with.": plan["warm_weights"],
        "States come from the noisy teacher's play, not the model's.": by_state and plan["teachers"],
        "States come from play that repeats the model's latest replies, and is otherwise random.": (
            by_state and not plan["teachers"]
        ),
        "After the judged reply, a prompt is answered as the model last answered it, or else at random. "
        "Each reply is played out once.": by_state and plan["guesses"],
        "Each episode trains on one of its turns, drawn at random. The run trained on many.": (
            is_env and plan["whole_episodes"]
        ),
        "An episode's calls and answer are one completion, with the tools' results masked out.": (
            plan.get("tools")
        ),
        "The run's reward model is left out: the environment's own rewards stand in.": profile.learned_weight,
        "There is no curriculum: it trains on the task that the run was tested on.": (
            profile.curriculum != "none"
        ),
        "The run held its frozen weights in 4 bits, and this holds them whole.": (
            plan["was_four_bit"] and not plan["unsloth"]
        ),
        "The run held its frozen weights whole, and this holds them in 4 bits.": (
            plan["unsloth"] and not plan["was_four_bit"]
        ),
        "There is no KL term: Unsloth would measure it from the base model, and so undo the warm start.": (
            profile.beta and not plan["options"]["beta"]
        ),
    }
    return [said for said, applies in found.items() if applies]
