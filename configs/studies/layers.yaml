# python train.py sweep configs/studies/layers.yaml --out runs/layers
# The paper's Table 7: orthogonal in the listed blocks, linear elsewhere. 24 runs.
title: Which blocks are orthogonal
summary: best5  # the paper's score
base: ../recipes/vit_tiny_imagenet.yaml
settings: {model.policy: PerLayer}
arms:
  none: {model.policy.blocks: []}
  0+1: {model.policy.blocks: [0, 1]}
  2+3: {model.policy.blocks: [2, 3]}
  4+5: {model.policy.blocks: [4, 5]}
  0+1+2+3: {model.policy.blocks: [0, 1, 2, 3]}
  0+1+4+5: {model.policy.blocks: [0, 1, 4, 5]}
  2+3+4+5: {model.policy.blocks: [2, 3, 4, 5]}
  all: {model.policy.blocks: [0, 1, 2, 3, 4, 5]}
seeds: [0, 1, 2]
