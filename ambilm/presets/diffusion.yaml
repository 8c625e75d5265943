objective:
  name: diffusion
