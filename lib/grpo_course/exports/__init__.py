"""Ways to take a finished run out of the course."""
