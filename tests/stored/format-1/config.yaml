trainer:
  callbacks:
  - class_path: lightning_stability.Stabilizer
    init_args:
      rollback:
        class_path: lightning_stability.NaNRollback
        init_args:
          skip_exceptions:
          - AssertionError
          - json.JSONDecodeError
          max_skips: 100
          max_rollbacks: 4
          budget_window: 200
          lower_lr: false
          snapshot_every: 60
          max_snapshots: 4
          snapshot_storage: disk
          replay: false
          save_batches: false
          on_incident: tests.stored.write.handle
      clipping:
        class_path: lightning_stability.AdaptiveGradientClipping
        init_args:
          method:
            class_path: lightning_stability.clipping.MedianClip
            init_args:
              window: 64
          max_norm: 2.5
          on_incident: tests.stored.write.handle
      amp:
        class_path: lightning_stability.AMPOverflowGuard
        init_args:
          min_scale: 0.5
          fallback: fp32
          replay: false
          on_incident: tests.stored.write.handle
      memory:
        class_path: lightning_stability.MemoryGrowthMonitor
        init_args:
          host_limit: 8TiB
          device_limit: 8589934592
          near_limit: stop
          max_oom_skips: 2
          on_incident: tests.stored.write.handle
      on_incident: tests.stored.write.handle
