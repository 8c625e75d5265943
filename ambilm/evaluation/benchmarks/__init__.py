"""Multiple-choice benchmarks, from local files or through lm-eval."""
