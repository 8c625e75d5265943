# Trains in a minute on a laptop, and is just large enough for every kind of layout.
model: {layers: 4, width: 64, heads: 4}
train: {steps: 200, global_batch: 16}
optimizer: {lr: 3e-3, warmup: 0.1}
