workers: 4
batch_size: 6
onward:
  device: cpu
