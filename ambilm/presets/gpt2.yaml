objective:
  name: gpt2
