# python train.py sweep configs/studies/depth_400m.yaml --out runs/depth_400m --data.root DIR
# A study of depth at about 400M parameters, for a cluster. DIR holds 8B of GPT-2's tokens,
# so none repeats. The blocks of each shape hold 284M parameters, and the embeddings the rest.
title: Residual rules from shallow to deep, at 400M parameters
base: ../recipes/gpt_fast_124m.yaml
settings:
  model.heads: 8
  data.max_device_batch: 8
  trainer.max_steps: 15000
grid:
  shape:
    depth=16: {model.depth: 16, model.width: 1216, model.mlp_width: 4864}
    depth=24: {model.depth: 24, model.width: 1024, model.mlp_width: 3728}
    depth=32: {model.depth: 32, model.width: 832, model.mlp_width: 3664}
tune: {optimizer.lr: auto}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
  hyper_connections: {model.policy: HyperConnections}
  attention_residuals: {model.policy: AttentionResiduals}
  norm_scale: {model.policy: NormScale}
  keel: {model.policy: Keel}
  deep_norm: {base: ../policies/deep_norm.yaml}
seeds: [0, 1, 2]
