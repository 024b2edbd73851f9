# python -m examples.classification fit --config examples/classification/config.yaml
seed_everything: 0
trainer:
  default_root_dir: runs/classification
  devices: 1
  max_epochs: 6
  log_every_n_steps: 10
  callbacks:  # --trainer.callbacks=[] gives the unguarded run
    - class_path: lightning_stability.Stabilizer
model:
  lr: 0.003
  leak: false  # true keeps every batch's feature maps
data:
  root: null  # a folder of labelled clips; null generates a stand-in
  batch_size: 16
