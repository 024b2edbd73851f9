AMPOverflowGuard:
  format: 1
  rates: {scale: 1.0, lowered: null}
  counts: {alert: 1}
  guard:
    clock: 40
    skips: []
    climb:
      home: 0.0
      home_load: 0.0
      age: 0
      climbing: false
      norms: []
    fallback:
      wide: false
      retry_at: 0
      interval: 100
      recent: []
    share:
      skipped: [false, false, false, false, false, false, false, false, false, false, false, false, false, false, false, false,
        false, false, false, false, false, false, false, false, false, false, false, false, false, false, false, false, false,
        false, false, false, false, false, false, false]
      alerted: false
      any_update: true
    underflow_reported: false
    rounding_checked: true
