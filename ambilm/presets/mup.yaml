# CompleteP's rules, under which one rate suits every size. Name it after a size, whose rate it replaces.
# The matrices of 125m then get 6.7e-4 and those of 6.7b 1.3e-4, close to those presets' own rates.
model: {mup: {base_width: 256, base_layers: 2}}
optimizer: {lr: 2e-3}
