"""Incident command: find what broke five services, fix it, and tell people."""

from grpo_course.envs.incident.env import IncidentEnv

__all__ = ["IncidentEnv"]
