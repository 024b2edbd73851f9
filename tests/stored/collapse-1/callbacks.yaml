NaNRollback:
  by_design: {}
  counts: {rollback: 1}
  format: 1
  guard:
    checkpoints: []
    collapse:
      alerted: false
      blamed_the_lr: false
      cuts: [1.0]
      given_up: false
      vitals:
        0: {best_share: 0.2349243323999573, best_zeros: 0.1009521484375, share: 0.13424667218290678, tensors: 8, zeros: 0.1654052734375}
      well_at: 57
    discounted_checks: []
    doubt: null
    history:
      block_left: 22
      clock: 60
      trends:
        0:
          block: [0.9238487482070923, 0.8253093361854553, 0.5891709923744202]
          first: 2.134206771850586
          jolt: []
          level: 1.1158348321914673
          norms: [1.4707890947117823, 1.258723473449042, 1.5148233568406357]
          peak: 0.0
          previous_median: 1.1158348321914673
          scale: 1.1158348321914673
          streak: 0
          usual_norm: 1.7815317276807316
      updates: 60
    probation: {last: 12, length: 300, returns: 0}
    rate_plan: {chosen_at: 0.2, collapsed: 1.0, due: 76, failed: null, owed: null, pause: 64, proven: false, tested: true}
    rollbacks: [12]
    skips: []
  rates:
    lowered:
      '0.0': [0.2, 0.020000000000000004]
    scale: 0.1
  samples:
    ages: []
    costly: false
    dataset_size: null
    failures: {}
    fields: []
    passed_over: {}
    second_tries: [0, 0]
    unreadable: []
