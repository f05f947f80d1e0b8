# python train.py sweep configs/studies/curves.yaml --out runs/curves --data.root DIR
# The paper's Figure 2: training loss by step and top-1 by wall clock. 10 runs.
# The model and data set are our choice.
# Give each run the same hardware to itself, or the clocks cannot be compared.
title: Training curves of ViT-B on ImageNet-1k
summary: best5  # the paper's score
base: ../recipes/vit_imagenet.yaml
settings: {model.arch: vit_b}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2, 3, 4]
