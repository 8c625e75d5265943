"""A run on disk: its config and presets, its folder, its checkpoints and its mirror in MLflow."""
