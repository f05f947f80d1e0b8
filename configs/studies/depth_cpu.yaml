# python train.py sweep configs/studies/depth_cpu.yaml --out runs/depth_cpu --jobs 2 --data.root DIR
# Seven rules under the strong recipe on the novels. The blocks of each shape hold 197k parameters.
title: Residual rules from shallow to deep
base: ../compare.yaml
settings:
  model.heads: 1  # rotary positions could not split the narrowest shape in two
  model.compile: true  # but not under Attention Residuals, where each block would compile anew
  data.name: text
  trainer.max_steps: 600
grid:
  shape:
    depth=4: {model.depth: 4, model.width: 64, model.mlp_width: 256}
    depth=12: {model.depth: 12, model.width: 36, model.mlp_width: 155}
    depth=24: {model.depth: 24, model.width: 26, model.mlp_width: 105}
tune: {optimizer.lr: auto}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
  hyper_connections:
    model.policy: HyperConnections
    <<: &own_rate {policy_lr_scale: 0.25, tune: {policy_lr_scale: auto}}
  attention_residuals: {model.policy: AttentionResiduals, model.compile: false, <<: *own_rate}
  norm_scale: {model.policy: NormScale}
  keel: {model.policy: Keel, <<: *own_rate}
  deep_norm: {base: ../policies/deep_norm.yaml}
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
