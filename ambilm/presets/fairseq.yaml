# The initial weights of fairseq's language model. Name it after a size, whose init_std it puts back.
model: {init: fairseq, init_std: 0.02}
