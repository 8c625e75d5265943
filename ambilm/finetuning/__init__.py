"""Fine-tuning over a grid of settings and seeds.

catalogue  the tasks by name: their columns and their `metrics`
reading    a folder or files to training, dev and test `items`
entities   what a sequence of tags marks
tasks      items to examples, logits to predictions, and the baselines
finetune   the entry point: `preflight`'s checks, which need no torch, and then the grid
identity   what the trials in one folder must share
grid       every trial that the output `folder` lacks, by its `progress`, then the `summary`
copies     which items are the same, and which are not independent
scoring    predictions to scores, on a split or on a half of dev
choosing   the rates to add and the best setting, by one part of dev alone
trainer    one trial on the pre-training engine
predictor  the saved model, for dev items and for the user's own
"""
