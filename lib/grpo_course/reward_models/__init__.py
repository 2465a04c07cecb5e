"""Rewards that are learned from labelled states."""
