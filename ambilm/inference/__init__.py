"""A trained model in memory, which scores, fills in and generates text.

    methods     which ways of scoring and generating a model's objective allows
    examples    a text to the `Example` that asks the model about it
    scoring     the loss of tokens, and in `prompts` of (context, continuation) pairs
    generation  greedy choice, sampling, beam search and unmasking
    model       the loaded model, with its tokenizer

Only `generation` and `model` import torch with the module, so that evaluations can be listed without it.
"""
