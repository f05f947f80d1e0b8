# python train.py sweep configs/studies/stability_cpu.yaml --out runs/stability_cpu --jobs 2 --data.root DIR
# Both rules from a tenth of the best learning rate to thirty times it. 36 runs.
title: Stability over learning rates, on the novels
summary: best
base: ../novels.yaml
grid:
  optimizer.lr: [5e-4, 1.5e-3, 5e-3, 1.5e-2, 5e-2, 1.5e-1]
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2]
