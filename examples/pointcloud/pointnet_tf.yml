imports: [scans.py, keras_network.py]

dataset:
  name: PlyScans
  dataset_path:                 # or --dataset_path
  class_names: [ground, vegetation, roof]
  ignored_label_inds: [-1]
  crop: [6, 16]                 # the least and the greatest side, in the scan's units
  margin: 4
  steps_per_epoch_train: 128    # crops

model:
  name: LocalPointNet
  num_classes: 3

pipeline:
  name: SemanticSegmentation
  max_epoch: 15
  batch_size: 4
  test_batch_size: 4
  optimizer: {lr: 0.005}
  scheduler_gamma: 0.85
