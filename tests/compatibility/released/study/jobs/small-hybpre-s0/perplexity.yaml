format: 1
method: perplexity
