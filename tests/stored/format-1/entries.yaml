- class_path: lightning_stability.Stabilizer
  init_args:
    rollback: true
    clipping: false
    amp: true
    memory: true
    on_incident: null
- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method:
      class_path: lightning_stability.clipping.AutoClip
      init_args:
        percentile: 50.0
    max_norm: 2.5
    on_incident: tests.stored.write.handle
- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method:
      class_path: lightning_stability.clipping.ZClip
      init_args:
        z_threshold: 3.0
        alpha: 0.9
        warmup_steps: 10
    max_norm: 2.5
    on_incident: tests.stored.write.handle
- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method:
      class_path: lightning_stability.clipping.AGC
      init_args:
        ratio: 0.1
        eps: 0.01
        exclude:
        - net.2
    max_norm: 2.5
    on_incident: tests.stored.write.handle
- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method:
      class_path: lightning_stability.clipping.AdaGC
      init_args:
        headroom: 1.1
        beta: 0.9
        warmup_steps: 10
        warmup_norm: 2.0
    max_norm: 2.5
    on_incident: tests.stored.write.handle
- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method: median
    max_norm: 2.5
    on_incident: tests.stored.write.handle
- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method: autoclip
    max_norm: 2.5
    on_incident: tests.stored.write.handle
- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method: zclip
    max_norm: 2.5
    on_incident: tests.stored.write.handle
- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method: agc
    max_norm: 2.5
    on_incident: tests.stored.write.handle
- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method: adagc
    max_norm: 2.5
    on_incident: tests.stored.write.handle
