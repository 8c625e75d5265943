"""One file for each built-in evaluation. To add one, see docs/guides/extending/evaluation.md.

`plan`, `status` and `eval --help` import every module here, so slow imports go inside functions.
"""
