onward:
  seed: '7'
  device: cpu
  nproc: '2'
  strategy: fsdp
