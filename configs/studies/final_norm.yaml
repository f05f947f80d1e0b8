# python train.py sweep configs/studies/final_norm.yaml --out runs/final_norm
# The paper's Table 12 and Figures 8 and 9: a LayerNorm before the classifier. 30 runs.
title: ResNetV2-34 with and without a final LayerNorm
summary: best5  # the paper's score
base: ../recipes/resnetv2_tiny_imagenet.yaml
settings: {model.arch: resnetv2_34}
grid:
  model.final_norm: [false, true]
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
  global: {model.policy: Orthogonal, model.policy.scope: global}
seeds: [0, 1, 2, 3, 4]
