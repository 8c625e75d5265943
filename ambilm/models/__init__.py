"""Batches to losses: Megatron layers, attention and heads."""
