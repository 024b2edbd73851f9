callbacks:
  NaNRollback:
    format: 1
    rates:
      scale: 0.010000000000000002
      spared: {'0.0': 1.0}
      lowered:
        '0.1': [2.0, 0.020000000000000004]
        0.1.initial_lr: [2.0, 0.020000000000000004]
        scheduler 0.base_lrs.1: [2.0, 0.020000000000000004]
        scheduler 0._last_lr.1: [2.0, 0.020000000000000004]
      settings: {'0.0': 0.01, '0.1': 2.0, lr: 0.5}
    counts: {rollback: 1}
    guard:
      skips: []
      history:
        clock: 40
        updates: 40
        block_left: 25
        trends:
          0:
            first: 2.112312078475952
            level: 1.9556795358657837
            scale: 1.9556795358657837
            block: []
            previous_median: 1.9556795358657837
            streak: 0
            peak: 0.0
            norms: []
            usual_norm: 0.5727083870515398
            jolt: []
      collapse:
        vitals:
          0: {share: 0.21344459754231493, zeros: 0.0, best_share: 0.21344459754231493, best_zeros: 0.0, tensors: 6}
        cuts: []
        well_at: 40
        given_up: false
        alerted: false
        blamed_the_lr: false
      checkpoints: []
      doubt: null
      rollbacks: [36]
      probation: {returns: 0, last: 36, length: 300}
      rate_plan:
        failed: null
        owed: null
        proven: false
        tested: true
        due: 100
        pause: 64
        collapsed: null
        chosen_at: 2.0
        to_beat: !!python/tuple
        - 1.9328733012080193
        - 108
        - {'0.0': 1.0, '0.1': 1.0}
        took_back: false
      discounted_checks: []
    by_design: {}
    samples:
      ages: []
      costly: false
      failures: {}
      passed_over: {}
      unreadable: []
      second_tries: [0, 0]
      dataset_size: null
      fields: []
param_groups:
- lr: 0.01
  betas: &id001 !!python/tuple [0.9, 0.999]
  eps: 1.0e-08
  weight_decay: 0.01
  amsgrad: false
  maximize: false
  foreach: null
  capturable: false
  differentiable: false
  fused: null
  decoupled_weight_decay: true
  initial_lr: 0.01
  params: [0, 1, 2, 3]
- lr: 0.020000000000000004
  betas: *id001
  eps: 1.0e-08
  weight_decay: 0.01
  amsgrad: false
  maximize: false
  foreach: null
  capturable: false
  differentiable: false
  fused: null
  decoupled_weight_decay: true
  initial_lr: 0.020000000000000004
  params: [4, 5]
lr_schedulers:
- base_lrs: [0.01, 0.020000000000000004]
  last_epoch: 39
  _step_count: 40
  _is_initial: false
  _get_lr_called_within_step: false
  _last_lr: [0.01, 0.020000000000000004]
  lr_lambdas: [null, null]
