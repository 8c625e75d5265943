# A decoder goes on training under three objectives, and is then compared as an embedder and as a tagger.
#
#   ambilm demo        writes demo/sotu.jsonl
#   ambilm prepare demo/sotu.jsonl --out data/sotu-gpt2 --tokenizer distilbert/distilgpt2 --seq-len 64
#   data/stsb-en-test.csv and data/wnut17/ must hold the STS benchmark's test pairs and WNUT-17's files
#   ambilm submit deploy/studies/convert.yaml
#   ambilm report deploy/studies/convert.yaml
data: data/sotu-gpt2
assume: {seq_len: 64, vocab_size: 50258}
sizes:
  - distilgpt2: {init_from: distilbert/distilgpt2}
objectives:
  - nxtuni # as much further training, but still left to right
  - mntp: {objective: {name: mntp, mask_rate: 0.3}}
  - mskbi: {objective: {name: mskbi, mask_rate: 0.3}}
set:
  model: {dropout: 0}
  train: {steps: 100, global_batch: 16, log_every: 10}
  optimizer: {lr: 2e-4, warmup: 0.1}
  data.workers: 0
evaluations:
  - similarity: {data: data/stsb-en-test.csv}
  - tagging:
      {method: finetune, task: tagging, data: data/wnut17, attention: bidirectional, lr: 2e-4, batch: 32, seed: 0,
       epochs: 1, limit: 1700, dropout: 0}
