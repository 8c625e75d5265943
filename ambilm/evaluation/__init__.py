"""Evaluations that compare models across objectives.

base        the class that every evaluation derives from, and the registry that finds them
likelihood  the base class of those that ask how likely a text is
texts       the base class of those that read documents
results     metrics with their standard errors and direction, and the stored result
run         the one way to run an evaluation, on any number of ranks
builtin     one file for each evaluation
benchmarks  what the zero-shot evaluation reads: local files, and lm-eval's tasks
"""
