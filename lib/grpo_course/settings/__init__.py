"""Every setting of a run, declared once, and the profiles that give them values."""
