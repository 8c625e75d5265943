# The six variants at three sizes that a laptop can train, in about an hour of one core.
#
#   ambilm demo        prepares the corpus in demo/data
#   data/SST-2/        must hold GLUE's train.tsv and dev.tsv
#   ambilm submit deploy/studies/small.yaml --jobs 2
#   ambilm report deploy/studies/small.yaml
data: demo/data
assume: {seq_len: 64, vocab_size: 2048}
sizes:
  - 90k: {model: {layers: 2, width: 32, heads: 2}}
  - 230k: {model: {layers: 2, width: 64, heads: 4}}
  - 530k: {model: {layers: 3, width: 96, heads: 6}}
objectives: [nxtuni, nxtpre, mskuni, mskbi, hybuni, hybpre]
set:
  # A masked model predicts token frequencies until it finds a mask's neighbours. These settings hasten that.
  model: {positions: rotary, rotary_base: 100, init_std: 0.07}
  train: {steps: 1500, global_batch: 16, precision: fp32, log_every: 10}
  optimizer: {lr: 3e-3, schedule: wsd, warmup: 0.02, decay: 0.3}
  data.workers: 0
evaluations:
  - perplexity: {kind: exact}
  - suffix: {method: perplexity, kind: exact, suffix: 0.2, r_bidir: 0}
  - suffix-bidir: {method: perplexity, kind: exact, suffix: 0.2, r_bidir: 1}
  - infill: {gaps: 20}
  - infill-full: {method: infill, gaps: 4, scoring: full, candidates: mskbi, top_k: 8}
  - sst2:
      {method: finetune, task: sst2, data: data/SST-2, limit: 6000, epochs: 1, lr: 3e-3, batch: 32, seed: 0,
       dropout: 0, precision: fp32, show: [causal/accuracy, bidirectional/accuracy]}
