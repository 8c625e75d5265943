objective:
  name: mskuni
