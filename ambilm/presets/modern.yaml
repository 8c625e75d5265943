# The Llama family's layer. Name it after a size; add model.kv_heads for grouped-query attention.
model: {positions: rotary, norm: rms, activation: swiglu, bias: none}
