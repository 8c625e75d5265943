# GPT-2's architecture and objective.
objective: gpt2
model:
  layers: 12
  width: 768
  heads: 12
  activation: gelu_tanh
  positions: learned
  max_positions: 1024
  dropout: 0.1
train: {tokens: 100_000_000_000, global_batch: 512}
optimizer: {lr: 6e-4, schedule: cosine}
