objective:
  name: nxtuni
