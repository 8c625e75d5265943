"""Evaluations that compare across objectives: perplexity, infilling and zero-shot tasks."""
