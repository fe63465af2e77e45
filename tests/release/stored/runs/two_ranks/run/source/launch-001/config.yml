onward:
  seed: '7'
  device: cpu
  nproc: '2'
