NaNRollback:
  format: 1
  rates: {scale: 1.0, lowered: null}
  counts: {}
  guard:
    skips: []
    history:
      clock: 70
      updates: 70
      block_left: 12
      trends:
        0:
          first: 1.0328385829925537
          level: 0.12041531130671501
          scale: 0.12041531130671501
          block: [0.09361515752971172, 0.08897437155246735, 0.15084725804626942, 0.07710301643237472, 0.0907611008733511,
            0.1441458621993661, 0.11476697865873575, 0.11317831836640835, 0.1635295022279024, 0.08284119982272387, 0.10536937694996595,
            0.14281124528497458, 0.12946025654673576]
          previous_median: 0.12041531130671501
          streak: 0
          peak: 0.0
          norms: [0.11303254763292175, 0.13521103843850235, 0.11458658728335443, 0.29583867809737374, 0.1254585407244578,
            0.25330580605468916, 0.19859416656663914, 0.2097853018128606, 0.2969541373911415, 0.18205410156688753, 0.171076147718835,
            0.29078452053034887, 0.4683500621040895]
          usual_norm: 0.3908255520744369
          jolt: []
    collapse:
      vitals:
        0: {share: 0.20126936591538172, zeros: 0.0, best_share: 0.4048755104239748, best_zeros: 0.0, tensors: 4}
      cuts: []
      well_at: 57
      given_up: false
      alerted: false
      blamed_the_lr: false
    checkpoints: []
    doubt:
      why: null
      step: 20
      file: memory://run/stability/snapshot-20-7144bc484d
      history:
        last_good: 69
        calm_until: 32
        block_began: 57
        leap_at: -.inf
        undone: 0
        sizes: {net.0.weight: 0.4776474034229301, net.0.bias: 0.32556257311063264, net.1.weight: 0.5246948836566101, net.1.bias: 0.1948682963848114}
      suspicion: null
    rollbacks: []
    probation: {returns: 0, last: 0, length: -1}
    rate_plan: {failed: null, owed: null, proven: false, tested: false, due: 0, pause: 0, collapsed: null, chosen_at: 0.0}
    discounted_checks: []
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
