objective:
  name: unilm
