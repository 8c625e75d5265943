"""Zero-shot and few-shot benchmarks, from local files or through lm-eval."""
