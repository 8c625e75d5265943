# XLNet's architecture and objective, with memory: it needs a corpus prepared with the stream packing.
objective: {name: xlnet, memory: true, bidirectional_data: true}
model:
  layers: 12
  width: 768
  heads: 12
  norm_placement: post
  norm_eps: 1e-12
  positions: relative
  bias: mlp
  output_bias: true
  dropout: 0.1
train: {steps: 1_000_000, global_batch: 256}
optimizer: {lr: 1e-4, betas: [0.9, 0.999], eps: 1e-6}
