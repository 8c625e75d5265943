# The grid of Artetxe et al., "On the Role of Bidirectionality in Language Model Pre-Training" (2022), under
# fairseq's recipe: six variants from 125M to 6.7B parameters, each for 100B tokens.
#
#   ambilm prepare TEXT... --out data/pretraining --tokenizer openai-community/gpt2 --seq-len 1024 --holdout 0.0001
#   ambilm plan deploy/studies/paper.yaml --cluster PROFILE.yaml
#
# Confirmed: the variants' masks, attention and targets, each size's shape, and that a document sees earlier ones.
# Unconfirmed, since they have not been checked against the paper's text: every line below that says so, and
#   - the size presets' batches and rates, 100B tokens, rows of 1,024 and GPT-2's tokenizer
#   - pre-norm, sinusoidal positions and a tied output
#   - the tenth of plain causal documents in nxtpre, hybuni and hybpre
#   - AdamW's betas (0.9, 0.98), its weight decay of 0.01, and the linear decay
data: data/pretraining
sizes: # unconfirmed: that the paper's models had fairseq's initial weights
  - 125m: [125m, fairseq]
  - 355m: [355m, fairseq]
  - 1.3b: [1.3b, fairseq]
  - 2.7b: [2.7b, fairseq]
  - 6.7b: [6.7b, fairseq]
objectives: [nxtuni, nxtpre, mskuni, mskbi, hybuni, hybpre]
seeds: {125m: [0, 1, 2], 355m: [0, 1, 2]} # the larger sizes have one, and so earn no verdict
set:
  data.isolate_documents: false # as in Meta's port: a document sees those before it in its row
  model.dropout: 0.1 # unconfirmed: fairseq's default, though its GPT-3 architectures have none
  model.attention_dropout: 0 # unconfirmed: fairseq's default
  optimizer.clip: 0 # unconfirmed: fairseq's default
  optimizer.warmup: 0.00375 # unconfirmed: metaseq's 375M tokens, of 100B

# An evaluation is left out for the objectives that cannot give it.
evaluations:
  - perplexity: {kind: exact}
  - suffix: {method: perplexity, kind: exact, suffix: 0.2, r_bidir: 0}
  - suffix-bidir: {method: perplexity, kind: exact, suffix: 0.2, r_bidir: [1, 0.75, 0.5, 0.25]}
  - infill: {limit: 10000}
  - infill-full: {method: infill, limit: 10000, scoring: full, candidates: mskbi}
  - zeroshot: {kind: exact} # lm-eval's tasks, which need the `zeroshot` extra
  # GLUE's own folders, in data/glue. Each task tries 4 rates × 3 batch sizes under both kinds of attention.
  - cola: &glue
      {method: finetune, task: cola, data: data/glue, seed: 0, parallel: {zero: 2},
       show: [causal/matthews, bidirectional/matthews]}
  - mnli: &accuracy {<<: *glue, task: mnli, show: [causal/accuracy, bidirectional/accuracy]}
  - mrpc: {<<: *accuracy, task: mrpc}
  - qnli: {<<: *accuracy, task: qnli}
  - rte: {<<: *accuracy, task: rte}
  - sst2: {<<: *accuracy, task: sst2}
