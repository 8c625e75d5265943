# At length 1,024 a step is 0.5M tokens.
model: {layers: 12, width: 768, heads: 12}
train: {tokens: 100_000_000_000, global_batch: 512}
optimizer: {lr: 6e-4}
