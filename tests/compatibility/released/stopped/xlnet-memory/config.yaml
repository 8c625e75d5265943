format: 1
objective:
  name: xlnet
  mask_rate: 0.16666666666666666
  final_mask_rate: null
  spans: true
  max_span: 5
  memory: true
  memory_length: 24
  bidirectional_data: true
init_from: null
fork_from: null
model:
  layers: 1
  width: 16
  heads: 2
  kv_heads: null
  mlp_width: null
  activation: gelu
  norm: layer
  norm_placement: pre
  norm_eps: 1e-05
  positions: relative
  max_positions: null
  rotary_base: 10000.0
  segment_types: 0
  bias: mlp
  embedding_norm: false
  head_transform: false
  output_bias: false
  tied_output: true
  dropout: 0.0
  init_std: 0.1
data:
  sources:
  - path: /RELEASED/stream
    weight: 1.0
  isolate_documents: true
  workers: 0
  prefetch: 2
train:
  steps: 12
  tokens: null
  global_batch: 4
  micro_batch: 4
  seed: 0
  precision: fp32
  log_every: 1
  validate_every: 1000
  validate_rows: 4
  max_skipped: 10
optimizer:
  lr: 0.003
  schedule: linear
  warmup: 0.25
  decay: null
  final_lr: 0.0
  betas:
  - 0.9
  - 0.98
  eps: 1e-06
  weight_decay: 0.01
  clip: 1.0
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
