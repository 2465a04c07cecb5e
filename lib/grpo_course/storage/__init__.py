"""What is kept on disk: trajectories, logs, reports, checkpoints and the run folder."""
