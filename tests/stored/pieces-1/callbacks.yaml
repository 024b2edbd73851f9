MemoryGrowthMonitor:
  format: 1
  rates:
    scale: 1.0
    lowered: null
  counts:
    split: 5
  guard:
    skip_ages: []
    trained: true
  pieces:
    train 0:
      fits: 0.0
      fails: 432
      piece: 144.0
      wait: 6
      interval: 8
    val 0:
      fits: 0.0
      fails: 432
      piece: 144.0
      wait: 7
      interval: 8
