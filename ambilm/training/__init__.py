"""Pre-training: the checks before a run, the loop, and the engine that takes each step."""
