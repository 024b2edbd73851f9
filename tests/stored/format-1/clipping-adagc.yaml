epoch: 1
global_step: 40
pytorch-lightning_version: 2.6.6
callbacks:
  AdaptiveGradientClipping:
    format: 1
    rates: {scale: 1.0, lowered: null}
    counts: {}
    guard:
      method: AdaGC
      history:
        0:
          steps: 40
          means: {net.0.weight: 0.3966896707624502, net.0.bias: 0.17397941022267333, net.1.weight: 0.1522004990023696, net.1.bias: 0.07206747839918567,
            net.2.weight: 0.7243879476675623, net.2.bias: 0.12390219092776204}
      watches:
        0:
          norms: [2.768779816316049, 2.2036761764872828, 2.471093898852949, 3.287957778721532, 2.14158566813783, 3.0702496090178917,
            1.2837117098327397, 1.7829840002968487, 2.0336244158264005, 3.5330128679726456, 3.2057960832498087, 2.536266359227061,
            1.7384254783099147, 0.7868008757117471, 3.134798590422195, 2.874340731072728, 2.916050858227674, 1.3043083184582456,
            0.9264806867987085, 1.7430448564571295, 1.1568223270240552, 2.041145074630178, 0.8951554915900053, 1.1353419075792768,
            1.4893674116870208]
          clipped: [true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true,
            true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true,
            true, true, true, true]
          highest_usual: 4.409248054797373
          in_spike: false
optimizer_states:
- state: {}
  param_groups:
  - lr: 0.01921540421471623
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
  last_epoch: 40
  _step_count: 41
  _is_initial: false
  _get_lr_called_within_step: false
  _last_lr: [0.01921540421471623]
