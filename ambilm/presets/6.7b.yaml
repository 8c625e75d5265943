# At length 1,024 a step is 2M tokens.
model: {layers: 32, width: 4096, heads: 32}
train: {tokens: 100_000_000_000, global_batch: 2048}
optimizer: {lr: 1.2e-4}
