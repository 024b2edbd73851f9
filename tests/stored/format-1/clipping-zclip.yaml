epoch: 1
global_step: 40
pytorch-lightning_version: 2.6.6
callbacks:
  AdaptiveGradientClipping:
    format: 1
    rates: {scale: 1.0, lowered: null}
    counts: {}
    guard:
      method: ZClip
      history:
        0:
          first: []
          mean: 1.451726869139448
          deviation: 1.1984266593376482
      watches:
        0:
          norms: [0.9897403760969377, 0.7063017257309929, 0.706676363387165, 1.3220748555975361, 0.8204656858879318, 1.0221182413484968,
            0.6518545693143755, 0.30462211679597345, 0.7784307232533462, 0.9837169827960065, 1.0264219247230897, 0.7920308970467909,
            0.711247156594538, 0.6504722208728972, 1.5582988258628165, 1.0691416593427059, 1.2280397171500144, 0.47081735387380375,
            0.36668992861655264, 0.8543072095668227, 0.4804010164719321, 0.6943285990671999, 0.6242078568975007, 0.5237580720925896,
            1.0218391863502678]
          clipped: [false, false, false, false, false, false, false, false, false, false, false, false, false, false, false,
            false, false, false, false, false, false, false, false, false, false, false, false, false, false, false, false,
            false, false, false, false, false, false, false, false, false]
          highest_usual: 3.5760525085713897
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
