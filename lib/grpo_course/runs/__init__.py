"""A whole run: its stages in order, from the first episode to the report."""
