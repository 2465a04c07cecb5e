"""Plumbing that knows nothing of GRPO: errors, files, a user's code and figures."""
