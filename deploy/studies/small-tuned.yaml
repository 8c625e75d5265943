# The six variants, each tuned by itself, at three sizes that a laptop can train and with three seeds.
#
#   ambilm demo        prepares the corpus in demo/data
#   data/SST-2/        must hold GLUE's train.tsv and dev.tsv
#   ambilm submit deploy/studies/small-tuned.yaml --jobs 2
#   ambilm report deploy/studies/small-tuned.yaml
data: demo/data
assume: {seq_len: 64, vocab_size: 2048}
sizes:
  - 150k: {model: {layers: 2, width: 48, heads: 3}}
  - 280k: {model: {layers: 3, width: 64, heads: 4}}
  - 530k: {model: {layers: 3, width: 96, heads: 6}}
objectives: [nxtuni, nxtpre, mskuni, mskbi, hybuni, hybpre]
seeds: [0, 1, 2]
set:
  # A masked model predicts token frequencies until it finds a mask's neighbours. These settings hasten that.
  model: {positions: rotary, rotary_base: 100, init_std: 0.07}
  train: {steps: 750, global_batch: 16, precision: fp32, log_every: 10}
  optimizer: {name: muon, schedule: wsd, warmup: 0.02, decay: 0.3}
  data.workers: 0
tune:
  size: 150k
  search: {optimizer.lr: [2e-3, 4e-3, 8e-3, 1.6e-2], objective.mask_rate: [0.15, 0.3]}
  by: infill
  share: 1
  widen: 1
evaluations:
  - perplexity: {kind: exact}
  - suffix: {method: perplexity, kind: exact, suffix: 0.2, r_bidir: 0}
  - suffix-bidir: {method: perplexity, kind: exact, suffix: 0.2, r_bidir: 1}
  - infill: {gaps: 40}
  - sst2:
      {method: finetune, task: sst2, data: data/SST-2, limit: 6000, epochs: 2, lr: 2e-3, batch: 32, seed: 0,
       dropout: 0, precision: fp32, show: [causal/accuracy, bidirectional/accuracy], sizes: [530k]}
