# python train.py sweep configs/studies/sites.yaml --out runs/sites
# sites_cpu.yaml at full size, with the paper's ViT-S recipe. 16 tuning runs, then 20 runs.
title: Attention against MLP sites in ViT-S
base: ../recipes/vit_cifar100.yaml
tune: {optimizer.lr: [5e-4, 1e-3, 2e-3, 4e-3]}
arms:
  linear: {model.policy: Linear}
  attention: {model.policy: PerLayer, model.policy.kinds: [attn]}
  mlp: {model.policy: PerLayer, model.policy.kinds: [mlp]}
  both: {model.policy: Orthogonal}
seeds: [0, 1, 2, 3, 4]
