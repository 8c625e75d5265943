"""Heads: from the final hidden states to one loss per target."""
