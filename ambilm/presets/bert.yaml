objective:
  name: bert
