"""Grids of runs: cost plans, SLURM submission, scaling fits and reports."""
