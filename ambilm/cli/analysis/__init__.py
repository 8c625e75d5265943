"""The commands that draw conclusions from stored results."""
