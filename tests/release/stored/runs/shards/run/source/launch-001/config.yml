onward:
  seed: '7'
  device: cpu
