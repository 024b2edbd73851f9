# python -m examples.speech fit --config examples/speech/config.yaml --config examples/speech/fp16.yaml
trainer:
  default_root_dir: runs/speech-fp16
  accelerator: cpu
  plugins:  # real fp16, where precision=16-mixed would become bf16 on a CPU; --trainer.plugins=null gives fp32
    - class_path: lightning.pytorch.plugins.MixedPrecision
      init_args:
        precision: 16-mixed
        device: cpu
        scaler:
          class_path: torch.amp.GradScaler
          init_args:
            device: cpu
  callbacks:  # --trainer.callbacks=[] gives stock Lightning
    - class_path: lightning_stability.AMPOverflowGuard
model:
  features: pcm  # log gives features that fit in fp16
  check_nan: false  # with true, stock Lightning dies at its first step instead of stalling
data:
  redraw_silent: true  # so that the overflow is the only fault
