"""Batches to losses: Megatron layers, attention, heads and Hugging Face conversion."""
