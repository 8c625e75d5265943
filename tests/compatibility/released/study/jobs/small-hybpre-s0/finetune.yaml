format: 1
method: finetune
task: classification
data: /RELEASED/labelled
attention:
- causal
- bidirectional
lr: 0.01
batch: 8
seed: 0
epochs: 4
precision: fp32
