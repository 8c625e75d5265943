"""Checks of the machines that will train."""
