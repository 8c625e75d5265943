objective:
  name: ul2
