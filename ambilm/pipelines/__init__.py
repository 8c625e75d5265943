"""Text to batches: readers, tokenizer, shards, order, objectives and the loader."""
