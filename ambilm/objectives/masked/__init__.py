"""Objectives that hide some tokens and predict them from the rest."""
