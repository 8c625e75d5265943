"""Raw text to a corpus of shuffled, packed WebDataset shards."""
