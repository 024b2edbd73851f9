epoch: 1
global_step: 40
pytorch-lightning_version: 2.6.6
callbacks:
  AdaptiveGradientClipping:
    format: 1
    rates: {scale: 1.0, lowered: null}
    counts: {}
    guard:
      method: AGC
      history:
        0: {}
      watches:
        0:
          norms: [1.2820696438069574, 1.3121205706428476, 0.9151483480291488, 1.9573033445361367, 1.5906859560314235, 1.7789080814612153,
            0.9899491646561892, 1.2085886541846624, 1.362513867288414, 1.826394021578118, 2.0357880334705962, 1.6757708777142974,
            0.6362836383844445, 0.9936287032577605, 2.050993729187301, 2.0631150443468367, 1.7190128651897905, 0.9280670665779768,
            0.7577486518820111, 1.105483760260714, 0.9087221731958999, 1.1300486625284492, 1.2244337241948828, 1.5806633582255636,
            2.232549727476988]
          clipped: [true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true,
            true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true, true,
            true, true, true, true]
          highest_usual: 3.9992088666891736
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
