# The grid of Artetxe et al., "On the Role of Bidirectionality in Language Model Pre-Training" (2022):
# six variants from 125M to 6.7B parameters, each for 100B tokens. The size presets hold the batches and rates.
#
#   ambilm prepare TEXT... --out data/pretraining --tokenizer openai-community/gpt2 --seq-len 1024 --holdout 0.0001
#   ambilm plan deploy/studies/paper.yaml --cluster PROFILE.yaml
data: data/pretraining
sizes: [125m, 355m, 1.3b, 2.7b, 6.7b]
objectives: [nxtuni, nxtpre, mskuni, mskbi, hybuni, hybpre]
set:
  data.isolate_documents: false # as in Meta's port: a document sees those before it in its row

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
