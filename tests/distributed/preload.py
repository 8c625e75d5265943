"""What the fork server imports once, so that a rank starts in milliseconds."""

import gc

import ambilm.training.rank  # noqa: F401

gc.freeze()  # DeepSpeed collects garbage a dozen times as it starts
