trainer:
  callbacks:
  - class_path: lightning_stability.Stabilizer
    init_args:
      rollback:
        class_path: lightning_stability.NaNRollback
        init_args:
          skip_exceptions: []
          max_skips: null
          max_rollbacks: 8
          budget_window: 400
          lower_lr: true
          snapshot_every: 50
          max_snapshots: 3
          snapshot_storage: disk
          snapshot_dir: scratch/snapshots
          replay: true
          save_batches: true
          salvage: always
          on_incident: null
      clipping: true
      amp: true
      memory:
        class_path: lightning_stability.MemoryGrowthMonitor
        init_args:
          host_limit: null
          device_limit: null
          near_limit: alert
          max_oom_skips: 5
          split_batches: true
          on_incident: null
      on_incident: null
