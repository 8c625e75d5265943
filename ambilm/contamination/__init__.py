"""Which test items a prepared corpus holds, so that a model may have been trained on them.

overlap   the entry point, and the one pass over the corpus
sources   from a file or a study to its test items
layouts   what kind of test data a file is
matching  texts to words, and the search for runs of them
"""
