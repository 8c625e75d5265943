objective:
  name: mskbi
