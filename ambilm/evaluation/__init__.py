"""Scoring, perplexity, infilling, zero-shot tasks, fine-tuning and generation."""
