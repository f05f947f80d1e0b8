# python train.py sweep configs/studies/learning_rate.yaml --out runs/learning_rate
# The paper's Table 3: both rules at five learning rates. 60 runs.
title: Sensitivity to the learning rate
summary: best5  # the paper's score
grid:
  data:
    cifar10: {base: ../recipes/vit_cifar10.yaml}
    cifar100: {base: ../recipes/vit_cifar100.yaml}
  optimizer.lr: [5e-4, 8e-4, 1e-3, 2e-3, 5e-3]
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2]
