# ModernBERT's architecture and objective. Name another objective after it for that one.
objective: {name: bert, mask_rate: 0.3, sentence_task: false}
model:
  layers: 22
  width: 768
  heads: 12
  mlp_width: 1152
  activation: geglu
  bias: none
  norm_bias: false
  embedding_norm: true
  first_norm: false
  positions: rotary
  max_positions: 8192
  rotary_base: 160_000
  window: 64
  global_every: 3
  window_rotary_base: 10_000
  head_transform: true
  transform_bias: false
  output_bias: true
train: {steps: 100_000, global_batch: 512}
optimizer: {lr: 8e-4, betas: [0.9, 0.98], eps: 1e-6, schedule: wsd}
