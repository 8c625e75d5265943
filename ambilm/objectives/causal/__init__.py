"""Objectives that predict each token from those before it."""
