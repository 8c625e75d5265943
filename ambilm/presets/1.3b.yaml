# At length 1,024 a step is 1M tokens.
model: {layers: 24, width: 2048, heads: 32}
train: {tokens: 100_000_000_000, global_batch: 1024}
optimizer: {lr: 2e-4}
