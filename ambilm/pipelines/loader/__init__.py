"""Prepared corpora to the masked rows of each training step."""
