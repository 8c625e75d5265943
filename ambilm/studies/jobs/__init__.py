"""Starting, watching and stopping a study's jobs, under SLURM or on this machine."""
