"""The run: its config, process groups, DeepSpeed engine, loop, checkpoints and tracking."""
