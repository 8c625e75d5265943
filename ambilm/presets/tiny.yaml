# Trains in about a minute on a laptop, and is just large enough for every kind of layout.
#
# A masked model predicts only the tokens' frequencies until its attention finds a mask's neighbours. Fast rotary
# waves, biases and Muon hasten that, and word vectors this narrow need more than the usual init_std.
# With RMS norm and SwiGLU it is Llama's layer, so it can be exported.
model:
  {layers: 4, width: 64, heads: 4, positions: rotary, rotary_base: 30, norm: rms, activation: swiglu, init_std: 0.05}
train: {steps: 600, global_batch: 16}
optimizer: {name: muon, lr: 8e-3, momentum: 0.9, schedule: wsd, warmup: 0.03, decay: 0.5}
