"""Tuning each objective of a study by itself: the grid, its trials, and the record of what was chosen."""
