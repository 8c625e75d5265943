objective:
  name: hybpre
