# python train.py sweep configs/studies/sites_cpu.yaml --out runs/sites_cpu --jobs 2
# The orthogonal update at a small GPT's attention sites, its MLP sites, or both. 12 tuning runs,
# then 20 runs.
title: Attention against MLP sites on Shakespeare
summary: best
base: ../shakespeare_short.yaml
tune: {optimizer.lr: [2.5e-3, 5e-3, 1e-2]}
arms:
  linear: {model.policy: Linear}
  attention: {model.policy: PerLayer, model.policy.kinds: [attn]}
  mlp: {model.policy: PerLayer, model.policy.kinds: [mlp]}
  both: {model.policy: Orthogonal}
seeds: [0, 1, 2, 3, 4]
