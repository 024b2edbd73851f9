epoch: 1
global_step: 8
pytorch-lightning_version: 2.6.6
callbacks:
  Stabilizer:
    NaNRollback:
      format: 1
      rates: {scale: 1.0, lowered: null}
      counts: {skip: 3, fallback: 1}
      guard:
        skips: []
        rollbacks: []
        probation: {returns: 0, last: 0, length: -1}
        rate_plan: {failed: null, owed: null, proven: false, tested: false, due: 0, pause: 0}
        history:
          clock: 8
          updates: 5
          block_left: 3
          trends:
            0:
              first: 0.6160820722579956
              level: 0.6160820722579956
              scale: 1.0805457830429077
              block: [0.20575912296772003]
              previous_median: 0.6160820722579956
              streak: 0
              peak: 0.0
              norms: [1.6618810188091568]
              usual_norm: 2.6498087343794303
              jolt: []
      by_design:
        bounds: [inf]
    AdaptiveGradientClipping:
      format: 1
      rates: {scale: 1.0, lowered: null}
      counts: {skip: 3, fallback: 1}
      guard:
        method: MedianClip
        history:
          0:
            recent: [2.6498087343794303, 7.0661746506178345, 1.03851251191958, 4.096337758818095, 1.6618810188091568]
            unclipped: [2.6498087343794303, 7.0661746506178345, 1.03851251191958, 4.096337758818095, 1.6618810188091568]
        watches:
          0:
            norms: [2.6498087343794303, 7.0661746506178345, 1.03851251191958, 4.096337758818095, 1.6618810188091568]
            clipped: [false, false, false, false, false]
            highest_usual: 2.6498087343794303
            in_spike: false
    AMPOverflowGuard:
      format: 1
      rates: {scale: 1.0, lowered: null}
      counts: {skip: 3, fallback: 1}
      guard:
        clock: 8
        skips: [1, 2, 3]
        climb:
          home: 0.0
          home_load: 0.0
          age: 0
          climbing: false
          norms: []
        fallback:
          wide: true
          retry_at: 103
          interval: 200
          recent: []
        share:
          skipped: [false, false, false, false, false]
          alerted: false
          any_update: true
        underflow_reported: false
    MemoryGrowthMonitor:
      format: 1
      rates: {scale: 1.0, lowered: null}
      counts: {skip: 3, fallback: 1}
      guard:
        skip_ages: []
        trained: true
optimizer_states:
- state: {}
  param_groups:
  - lr: 0.01990019980009998
    momentum: 0
    dampening: 0
    weight_decay: 0
    nesterov: false
    maximize: false
    foreach: null
    differentiable: false
    fused: null
    initial_lr: 0.02
    params: [0, 1, 2, 3, 4, 5]
lr_schedulers:
- gamma: 0.999
  base_lrs: [0.02]
  last_epoch: 5
  _step_count: 6
  _is_initial: false
  _get_lr_called_within_step: false
  _last_lr: [0.01990019980009998]
MixedPrecision: {scale: 65536.0, growth_factor: 2.0, backoff_factor: 0.5, growth_interval: 2000, _growth_tracker: 5}
