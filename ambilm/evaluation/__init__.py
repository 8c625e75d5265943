"""Evaluations that compare models across objectives.

base         the class that every evaluation derives from, and the registry that finds them
likelihood   the base class of those that ask how likely a text is
texts        the base class of those that read documents
results      metrics with their standard errors and direction
item_ids     an item's identity, by which two results are paired
provenance   what a result is made from, worked out from its inputs
storing      making a result, and keeping it in the model's run
unigram      the baseline of token predictions, from the training corpus's frequencies
identity     which items a user's evaluation scored
run          the one way to run an evaluation, on any number of ranks
builtin      one file for each evaluation
embeddings   what similarity and retrieval share and read, and `ambilm embed`
benchmarks   what the zero-shot evaluation reads: local files, and lm-eval's tasks
"""
