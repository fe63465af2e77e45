dataset: {name: scans.Scans, count: 10}
model: {name: scans.Net, num_classes: 3}
pipeline:
  batch_size: 2
  max_epoch: 3
  optimizer: {lr: 0.1, momentum: 0.9}
  scheduler_gamma: 0.5
