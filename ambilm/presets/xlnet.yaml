objective:
  name: xlnet
