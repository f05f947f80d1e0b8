# python train.py sweep configs/studies/gamma.yaml --out runs/gamma
# Four shapes under the paper's ViT recipe. Gamma is width / blocks, and every shape
# is within 1% of ViT-S's parameters. 32 tuning runs, then 24 runs.
title: Width against depth in a ViT
base: ../recipes/vit_cifar100.yaml
tune: {optimizer.lr: [5e-4, 1e-3, 2e-3, 4e-3]}
grid:
  shape:
    gamma_8: {model.width: 192, model.depth: 24, model.heads: 3}
    gamma_23: {model.width: 272, model.depth: 12, model.heads: 4}
    gamma_64: {model.arch: vit_s}  # 384 wide and 6 deep
    gamma_181: {model.width: 544, model.depth: 3, model.heads: 8}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2]
