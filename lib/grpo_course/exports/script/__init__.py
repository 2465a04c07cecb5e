"""Write a run as a plain TRL script. `plan.py` decides what it says, and `templates/` says it."""
