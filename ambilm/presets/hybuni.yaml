objective:
  name: hybuni
