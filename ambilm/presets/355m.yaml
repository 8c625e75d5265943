# At length 1,024 a step is 0.5M tokens.
model: {layers: 24, width: 1024, heads: 16}
train: {tokens: 100_000_000_000, global_batch: 512}
optimizer: {lr: 3e-4}
