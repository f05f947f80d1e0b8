# python train.py sweep configs/studies/dynamics.yaml --out runs/dynamics
# The paper's Figures 3, 10 and 11: norms and cosines at every residual site. 10 runs.
title: Stream dynamics of ViT-S on TinyImageNet
summary: best5  # the paper's score
base: ../recipes/vit_tiny_imagenet.yaml
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2, 3, 4]
