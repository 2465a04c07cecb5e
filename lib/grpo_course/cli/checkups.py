"""The commands that look before any training: `doctor`, `check` and `audit`."""

import json
from dataclasses import asdict, replace
from typing import Any

import grpo_course as course
from grpo_course.checks.doctor import Check, check_training
from grpo_course.checks.signal import check_signal
from grpo_course.cli.options import (
    MODEL_FLAGS,
    Add,
    Print,
    add_environment,
    add_rewards,
    add_settings,
    chosen_env,
    chosen_profile,
    print_checks,
    settings,
)
from grpo_course.core.env import Env
from grpo_course.core.policies import can_sample
from grpo_course.envs import BUILT_IN
from grpo_course.settings.profiles import Profile
from grpo_course.training.objective import training_reward, user_terms


def register(add: Add) -> None:
    parser = add("doctor", doctor, "check that this machine can run the course")
    parser.add_argument("--train", action="store_true", help="also take real steps, and check their gradient")
    add_settings(parser, *MODEL_FLAGS, "backend")

    parser = add("check", check, "exit 1 if an environment breaks the contract or gives no signal")
    add_environment(parser)
    add_settings(parser)

    parser = add("audit", audit, "exit 1 if a degenerate policy pays")
    add_environment(parser)
    add_settings(parser, "reward_model")
    add_rewards(parser)


def doctor(args: Any, out: Print) -> int:
    profile = chosen_profile(args) if args.train else None
    if profile:
        course.choose_backend(profile)  # Unsloth must be imported first
    checks = course.check_setup(profile or (chosen_profile(args) if args.profile else None))
    if profile and all(check.ok for check in checks):
        checks += check_training(profile)
    status = print_checks(checks, args, out)
    if args.train and not args.json:
        print("\nTo report a problem, paste all of the lines above.")
    return status


def check(args: Any, out: Print) -> int:
    env = chosen_env(args)
    local = (args.env in BUILT_IN or ".py:" in args.env) and not args.env_arg
    checks = course.check_env(env, args.env if local else None)
    if all(check.ok for check in checks):
        checks.append(_signal(env, chosen_profile(args, env)))
    return print_checks(checks, args, out)


def _signal(env: Env, profile: Profile) -> Check:
    """Where actions can be sampled, this needs no model."""
    if profile.signal_check == "off" or (profile.warm_starts and not can_sample(env)):
        return Check("signal", True, "not checked")
    agent = None
    if not (can_sample(env) and (profile.warm_starts or profile.decoding == "constrained")):
        course.choose_backend(profile)  # Unsloth must be imported first
        agent = course.load_agent(profile)
    # A reward model is not trained yet, so the score that it will learn to predict stands in for it.
    reward = replace(profile.reward(), terms=user_terms(profile))
    signal = check_signal(env, profile, course.Reward() if profile.learned_weight else reward, agent)
    return Check(
        "signal", not signal.cure or (agent is not None and profile.signal_check == "warn"), str(signal)
    )


def audit(args: Any, out: Print) -> int:
    env = chosen_env(args)
    # The direct recipe pays the score alone. What can be gamed is the other's blend with the step reward.
    profile = course.get_profile(args.profile or "cpu", env, **settings(args)).following("warm_start")
    if profile.learned_weight and not profile.reward_model:
        print(
            "No reward model was given, so the score that it learns to predict stands in for it. "
            "Audit a trained one with --reward-model DIR."
        )
        final = profile.final_weight + profile.learned_weight
        profile = profile.but(learned_weight=0.0, states="", final_weight=final)
    findings = course.audit(env, training_reward(profile))
    flagged = [finding.policy for finding in findings if finding.flag]
    if args.json:
        out(json.dumps({"passed": not flagged, "policies": {f.policy: asdict(f) for f in findings}}))
    else:
        out(course.audit_table(findings).to_string())
        out(
            f"Failed. These policies pay: {'; '.join(flagged)}"
            if flagged
            else "Passed: no degenerate policy pays."
        )
    return 1 if flagged else 0
