seed_everything: 0
trainer:
  default_root_dir: runs/detection
  devices: 1
  max_steps: 200
  log_every_n_steps: 10
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lightning_stability.Stabilizer
model:
  lr: 0.02
  backbone: resnet18
  width: 24
data:
  root: null  # a Pascal VOC folder; without one, stand-in pictures are drawn
  batch_size: 2
  keep_empty_boxes: false
