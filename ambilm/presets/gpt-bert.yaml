# One model as decoder and encoder: both parts predict from the slot before, so they share the output head.
objective:
  name: mixture
  parts:
    causal:
      objective: {name: nxtuni}
      weight: 1
    masked:
      objective: {name: mntp, mask_rate: 0.3, final_mask_rate: 0.15}
      weight: 15
