"""Evaluations that compare models across objectives.

base         the class that every evaluation derives from, and the registry that finds them
likelihood   the base class of those that ask how likely a text is
texts        the base class of those that read documents
results      metrics with their standard errors and direction, and the stored result
item_scores  each item's score behind a metric, which results keep so that they can be compared
influence    such scores for the metrics that are no means, such as F1 and correlations
unigram      the baseline of token predictions, from the training corpus's frequencies
identity     which items a user's evaluation scored
run          the one way to run an evaluation, on any number of ranks
builtin      one file for each evaluation
embeddings   what similarity and retrieval share and read, and `ambilm embed`
benchmarks   what the zero-shot evaluation reads: local files, and lm-eval's tasks
"""
