# python train.py sweep configs/studies/cifar10_cpu.yaml --out runs/cifar10_cpu --jobs 2
# Figure 3 at CPU scale. The paper names AdamW and the authors' code uses Adam, so both run. 12 runs.
title: A small ViT on CIFAR-10
summary: best5  # the paper's score
base: ../cifar10_cpu.yaml
grid:
  optimizer:
    adamw: {optimizer: torch.optim.AdamW}
    adam: {optimizer: torch.optim.Adam}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2]
