objective:
  name: fim
