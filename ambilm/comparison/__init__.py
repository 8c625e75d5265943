"""Whether one model or objective is better than another, from their scores on the same items.

results  which metrics of stored results compare, and why the others do not
compare  `ambilm compare`: the results of two runs, checkpoints, folders or files
"""
