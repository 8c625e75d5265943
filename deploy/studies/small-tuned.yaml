# The six variants, each tuned by itself, with three seeds at one size that a laptop can train.
#
#   ambilm demo        writes demo/sotu.jsonl
#   ambilm prepare demo/sotu.jsonl --out data/sotu-64 --tokenizer train:2048 --seq-len 64 --holdout 0.04
#   data/SST-2/        must hold GLUE's train.tsv and dev.tsv
#   ambilm submit deploy/studies/small-tuned.yaml --jobs 2
#   ambilm report deploy/studies/small-tuned.yaml
data: data/sotu-64
assume: {seq_len: 64, vocab_size: 2048}
sizes:
  - 240k: [tiny, {model.layers: 2}]
objectives: [nxtuni, nxtpre, mskuni, mskbi, hybuni, hybpre]
seeds: [0, 1, 2]
set:
  train: {steps: 4400, precision: fp32, log_every: 20, validate_every: 550}
  data.workers: 0
tune: # each variant chooses by its own validation loss, so none is tuned for a measure that it is then ranked on
  search: {optimizer.lr: [3e-3, 6e-3, 1.2e-2]}
  share: 0.25
  widen: 1
evaluations:
  - perplexity: {kind: exact, at: [0.25, 0.5, 0.75]}
  - infill: {gaps: 10, at: [0.25, 0.5, 0.75]}
  - sst2:
      {method: finetune, task: sst2, data: data/SST-2, limit: 6000, epochs: 2, lr: 2e-3, batch: 32, seed: 0,
       dropout: 0, precision: fp32, show: [causal/accuracy, bidirectional/accuracy]}
