objective:
  name: spanbert
