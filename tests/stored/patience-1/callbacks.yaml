NaNRollback:
  format: 1
  rates: {scale: 1.0, lowered: null}
  counts: {rollback: 1}
  guard:
    skips: []
    history:
      clock: 10
      updates: 9
      block_left: 4
      trends:
        0:
          first: 0.7775030732154846
          level: 0.7775030732154846
          scale: 0.7775030732154846
          block: []
          previous_median: null
          streak: 0
          peak: 0.0
          norms: []
          usual_norm: 0.0
          jolt: []
    collapse:
      vitals:
        0: {share: 0.19267109272635555, zeros: 0.0, best_share: 0.19267109272635555, best_zeros: 0.0, tensors: 6}
      cuts: []
      well_at: 8
      given_up: false
      alerted: false
      blamed_the_lr: false
    checkpoints: []
    doubt: null
    rollbacks: [10]
    probation: {returns: 0, last: 10, length: 60}
    rate_plan: {failed: null, owed: null, proven: false, tested: false, due: 0, pause: 0, collapsed: null, chosen_at: 0.0}
    discounted_checks: [0]
  by_design:
    bounds: [inf]
  samples:
    ages: []
    costly: false
    failures: {}
    passed_over: {}
    unreadable: []
    second_tries: [0, 0]
    dataset_size: null
    fields: []
