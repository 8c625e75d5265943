objective:
  name: nxtpre
