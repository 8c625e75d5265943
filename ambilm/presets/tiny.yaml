# Trains in a minute on a laptop, and is just large enough for every kind of layout.
# At the usual init_std, word vectors this narrow are so faint that it long predicts only their frequencies.
model: {layers: 4, width: 64, heads: 4, init_std: 0.07}
train: {steps: 600, global_batch: 16}
optimizer: {lr: 3e-3, warmup: 0.1}
