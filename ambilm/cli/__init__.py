"""Thin commands. `--help` stays quick because each imports its work only when it runs.

The public functions, such as `ambilm.plan`, are imported on first use.
"""
