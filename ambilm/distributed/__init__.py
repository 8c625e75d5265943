"""The ranks of a job: starting them, their process groups and the parallel layout."""
