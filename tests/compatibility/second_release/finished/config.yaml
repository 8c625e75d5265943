format: 1
objective:
  name: hybpre
  mask_rate: 0.15
  final_mask_rate: null
  attention: prefix
  predict: all
  causal_rate: 0.1
init_from: null
fork_from: null
model:
  layers: 1
  width: 16
  heads: 2
  kv_heads: null
  head_dim: null
  qk_norm: false
  window: null
  global_every: null
  mlp_width: null
  activation: gelu
  norm: layer
  norm_bias: true
  first_norm: true
  norm_placement: pre
  norm_eps: 1e-05
  positions: sinusoidal
  max_positions: null
  rotary_base: 10000.0
  window_rotary_base: null
  rotary_scaling: null
  segment_types: 0
  bias: all
  embedding_norm: false
  head_transform: false
  transform_bias: true
  output_bias: false
  tied_output: true
  dropout: 0.0
  attention_dropout: null
  init_std: 0.1
  init: normal
  mup: null
data:
  sources:
  - path: /RELEASED/documents
    weight: 2.0
  - path: /RELEASED/others
    weight: 1.0
  isolate_documents: true
  workers: 0
  prefetch: 2
train:
  steps: 40
  tokens: null
  flops: null
  global_batch: 4
  micro_batch: 4
  seed: 0
  precision: fp32
  fast_paths: auto
  log_every: 8
  validate_every: 1000
  validate_rows: 4
  validate_on: all
  max_skipped: 10
optimizer:
  name: adamw
  lr: 0.01
  schedule: wsd
  warmup: 0.25
  decay: 0.2
  final_lr: 0.0
  weight_decay: 0.01
  clip: 1.0
  betas:
  - 0.9
  - 0.98
  eps: 1e-06
parallel:
  tensor: 1
  pipeline: 1
  zero: 1
  sequence: false
  recompute: false
  offload: false
  timeout: 1200.0
checkpoint:
  every: 1000
  keep: 2
  milestones: []
tracking:
  enabled: false
  uri: null
  experiment: ambilm
  name: null
  tags: {}
