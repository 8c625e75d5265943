"""What the evaluations of embeddings share and read, and `ambilm embed`."""
