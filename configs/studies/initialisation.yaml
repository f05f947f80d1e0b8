# python train.py sweep configs/studies/initialisation.yaml --out runs/initialisation
# The paper's Table 10: three initialisations, with the rate multiplied by 0.1 at each milestone.
# 30 runs.
title: ResNetV2-50 on CIFAR-100 by initialisation
summary: best5  # the paper's score
base: ../recipes/resnetv2_cifar100.yaml
settings: {model.arch: resnetv2_50, schedule.decay: 0.1}
grid:
  model.init: [xavier, kaiming, orthogonal]
arms:
  linear: {model.policy: Linear}
  global: {model.policy: Orthogonal, model.policy.scope: global}
seeds: [0, 1, 2, 3, 4]
