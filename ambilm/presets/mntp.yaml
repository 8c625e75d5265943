objective:
  name: mntp
