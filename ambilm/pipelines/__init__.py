"""Text to batches: readers, the tokenizer, preparation, the corpus and the loader."""
