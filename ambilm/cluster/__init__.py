"""Running jobs under SLURM or on this machine. Nothing here knows what a job computes."""
