# BERT's architecture and objective. Name `unilm` or `spanbert` after it for theirs.
objective: bert
model:
  layers: 12
  width: 768
  heads: 12
  norm_placement: post
  norm_eps: 1e-12
  positions: learned
  max_positions: 512
  segment_types: 2
  embedding_norm: true
  head_transform: true
  output_bias: true
  dropout: 0.1
train: {steps: 1_000_000, global_batch: 256}
optimizer: {lr: 1e-4, betas: [0.9, 0.999], eps: 1e-6}
