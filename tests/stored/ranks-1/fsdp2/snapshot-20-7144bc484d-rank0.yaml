format: 1
ranks: 2
sharded: true
clock: 20
global_step: 20
tensors:
  net.0.weight: !tensor
    values:
    - [0.3024091124534607, 0.5514475107192993, 0.19349552690982819, -0.13560982048511505]
  net.0.bias: !tensor
    values: [-0.23834052681922913]
  net.1.weight: !tensor
    values:
    - [-0.15512129664421082, 0.4016987979412079]
  net.1.bias: !tensor
    values: [0.13059790432453156]
  bounds: !tensor
    values: [0.0, .inf]
  '#0': !tensor {values: 20.0}
  '#1': !tensor
    values:
    - [-0.18464908003807068, -0.05786040425300598, 0.12645964324474335, 0.18014276027679443]
  '#2': !tensor
    values:
    - [0.0019242146518081427, 0.0007390868267975748, 0.0015592622803524137, 0.0019115054747089744]
  '#3': !tensor {values: 20.0}
  '#4': !tensor
    values: [-0.051682110875844955]
  '#5': !tensor
    values: [0.0017438230570405722]
  '#6': !tensor {values: 20.0}
  '#7': !tensor
    values:
    - [0.05405697599053383, -0.39293891191482544]
  '#8': !tensor
    values:
    - [0.00818257313221693, 0.005978770088404417]
  '#9': !tensor {values: 20.0}
  '#10': !tensor
    values: [0.18330727517604828]
  '#11': !tensor
    values: [0.02227928303182125]
owners: {}
on_host: ['#0', '#1', '#2', '#3', '#4', '#5', '#6', '#7', '#8', '#9', '#10', '#11']
optimizers:
- class: Adam
  states:
  - "\0net.0.weight": {step: "\0#0", exp_avg: "\0#1", exp_avg_sq: "\0#2"}
    "\0net.0.bias": {step: "\0#3", exp_avg: "\0#4", exp_avg_sq: "\0#5"}
    "\0net.1.weight": {step: "\0#6", exp_avg: "\0#7", exp_avg_sq: "\0#8"}
    "\0net.1.bias": {step: "\0#9", exp_avg: "\0#10", exp_avg_sq: "\0#11"}
  groups:
  - {amsgrad: false, maximize: false, foreach: false, capturable: false, differentiable: false, fused: null, decoupled_weight_decay: false}
swa_counts: []
notes:
  trends:
    0:
      first: 1.0328385829925537
      level: 0.7353930175304413
      scale: 0.7353930175304413
      block: [0.29301030188798904, 0.4097259044647217, 1.1264838576316833, 0.32937853038311005]
      previous_median: 0.7353930175304413
      streak: 0
      peak: 0.0
      norms: [0.5788104653745925, 0.7531943052706543, 1.6913604643387725, 0.6661312976697188]
      usual_norm: 0.9169752404976458
      jolt: []
  guards: {}
  patience: []
  age: 20
  scheduled: [0.02]
  scale: 1.0
