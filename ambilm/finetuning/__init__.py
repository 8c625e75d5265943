"""Fine-tuning over a grid of settings and seeds.

    catalogue  the tasks by name: their columns and their metrics
    splits     a folder or files to training and dev items, by `items`
    tasks      items to examples, and logits to predictions
    trainer    one trial on the pre-training engine
    search     every trial that the `folder` lacks, then the `summary`
    predictor  the saved model, for dev items and for the user's own

`config` and `start` import no torch.
"""
