# python train.py sweep configs/studies/epsilon.yaml --out runs/epsilon
# The paper's Figure 6: the constant added to the squared stream norm. 30 runs.
title: Sensitivity to epsilon
summary: best5  # the paper's score
base: ../recipes/vit_tiny_imagenet.yaml
grid:
  model.policy.eps: [1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3]
baseline: 1e-6
seeds: [0, 1, 2, 3, 4]
