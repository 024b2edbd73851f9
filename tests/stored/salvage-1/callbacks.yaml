NaNRollback:
  format: 1
  rates: {scale: 1.0, lowered: null}
  counts: {skip: 8, salvage: 16}
  guard:
    skips: [1, 3, 4, 5, 6, 7, 8, 11, 17, 27]
    history:
      clock: 30
      updates: 22
      block_left: 10
      trends:
        0:
          first: 5.962616920471191
          level: 2.089282751083374
          scale: 2.089282751083374
          block: [1.6895502805709839, 0.6461356282234192, 2.232213020324707, 0.5273718237876892, 0.9917078018188477, 2.937434434890747]
          previous_median: 2.089282751083374
          streak: 0
          peak: 0.0
          norms: [3.503041831269608, 3.3158305275898687, 4.018990109278287, 3.9028067278603267, 2.746931936960526, 4.734042822698942]
          usual_norm: 4.996693146913326
          jolt: []
    collapse:
      vitals:
        0: {share: 0.04168211239314612, zeros: 0.020833333333333332, best_share: 0.10985160706467735, best_zeros: 0.010416666666666666,
          tensors: 6}
      cuts: []
      well_at: 24
      given_up: false
      alerted: false
      blamed_the_lr: false
    checkpoints: []
    doubt: null
    rollbacks: []
    probation: {returns: 0, last: 0, length: -1}
    rate_plan: {failed: null, owed: null, proven: false, tested: false, due: 0, pause: 0, collapsed: null, chosen_at: 0.0}
    discounted_checks: []
  by_design: {}
  samples:
    ages: [29, 28, 27, 26, 25, 24, 23, 22, 19, 18, 17, 16, 15, 14, 13, 12, 9, 8, 7, 6, 5, 4, 3, 2]
    costly: true
    failures: {1: 2, 9: 2, 17: 2, 25: 2, 33: 2, 41: 2, 49: 2, 57: 2}
    passed_over: {1: 1, 9: 1, 17: 1, 25: 1, 33: 1, 41: 1, 49: 1, 57: 1}
    unreadable: [9]
    second_tries: [0, 8]
    dataset_size: 80
    fields: ['batch[0]']
