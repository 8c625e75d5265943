"""Faster ways to the same numbers, and the start-up checks that decide which of them run."""
