# python -m examples.speech fit --config examples/speech/config.yaml
seed_everything: 0
trainer:
  default_root_dir: runs/speech
  devices: 1
  max_epochs: 4  # of 100 batches each
  log_every_n_steps: 10
  callbacks:  # --trainer.callbacks=[] gives the unguarded run
    - class_path: lightning_stability.Stabilizer
model:
  lr: 0.002
data:
  speech_dir: null  # a folder of clean speech; null generates a stand-in
  noise_dir: null  # a folder of noise, likewise
  redraw_silent: false  # true gives a run without the fault
