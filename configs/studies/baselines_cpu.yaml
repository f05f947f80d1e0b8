# python train.py sweep configs/studies/baselines_cpu.yaml --out runs/baselines_cpu --jobs 2
# A short check that no baseline is held back by how we start it. It does not rank them.
title: The baselines in a short run on Shakespeare
summary: best
base: ../shakespeare_short.yaml
settings:
  model.width: 64
  data.val_tokens: 32768
  schedule.warmup_steps: 50
  stream.enabled: false
  trainer.max_steps: 400
tune: {optimizer.lr: [3e-3, 6e-3, 1.2e-2]}
arms:
  linear: {base: ../policies/linear.yaml, tune: {optimizer.lr: [3e-3, 6e-3, 1.2e-2, 2.4e-2]}}
  post_norm: {base: ../policies/post_norm.yaml, tune: {optimizer.lr: [7.5e-4, 1.5e-3, 3e-3]}}
  deep_norm: {base: ../policies/deep_norm.yaml, tune: {optimizer.lr: [1.5e-3, 3e-3, 6e-3]}}
  linear_xavier: {base: ../policies/linear.yaml, model.xavier: true}
  post_norm_xavier:
    {base: ../policies/post_norm.yaml, model.xavier: true, tune: {optimizer.lr: [1.5e-3, 3e-3, 6e-3]}}
  deep_norm_xavier: {base: ../policies/deep_norm.yaml, model.xavier: true}
  depth_scale: {base: ../policies/depth_scale.yaml}
  layer_scale: {base: ../policies/layer_scale.yaml}
  rezero: {base: ../policies/rezero.yaml}
  norm_scale: {base: ../policies/norm_scale.yaml}
  peri_norm_embedding: {base: ../policies/peri_norm_embedding.yaml}
  gram_schmidt: {base: ../policies/gram_schmidt.yaml}
  gated_residual:
    base: ../policies/gated_residual.yaml
    tune: {optimizer.lr: [3e-3, 6e-3], policy_lr_scale: [0.1, 1]}
  hyper_connections: {base: ../policies/hyper_connections.yaml}
  identity_hyper_connections: {base: ../policies/identity_hyper_connections.yaml}
