onward:
  seed: '7'
