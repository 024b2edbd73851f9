- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method: precedent
- class_path: lightning_stability.AdaptiveGradientClipping
  init_args:
    method:
      class_path: lightning_stability.clipping.PrecedentClip
      init_args:
        headroom: 4.0
