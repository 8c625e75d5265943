# When should training switch from causal to masked? It runs on the corpus that `ambilm demo` prepares.
data: demo/data
assume: {seq_len: 64, vocab_size: 2048}
sizes:
  - mini: {model: {layers: 2, width: 64, heads: 4, positions: rotary, rotary_base: 100, init_std: 0.07}}
objectives:
  - nxtuni
  - mskbi
  - early-switch: # one run in two phases
      objective:
        name: schedule
        phases: [{objective: nxtuni, share: 0.25}, {objective: mskbi, share: 0.75}]
endings:
  # These fork from nxtuni's checkpoint where its rate starts to decay, so each pays for half a run.
  nxtuni: [mskbi, hybuni]
set:
  train: {steps: 600, global_batch: 16}
  optimizer: {lr: 3e-3, warmup: 0.03, schedule: wsd, decay: 0.5}
evaluations:
  - perplexity: {kind: exact}
  - infill: {gaps: 8}
