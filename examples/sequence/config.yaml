seed_everything: 0
trainer:
  default_root_dir: runs/sequence
  devices: 1
  max_steps: 600
  val_check_interval: 200
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  callbacks:
    - class_path: lightning_stability.Stabilizer
model:
  lr: 0.6
  model_size: 64
  warmup: 100
data:
  path: null  # a file in the format of CMUdict; without one, stand-in words are made up
  batch_size: 64
