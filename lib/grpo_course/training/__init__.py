"""What surrounds a GRPO step: the loop, the two recipes, and where their prompts come from."""
