# python train.py sweep configs/studies/cifar10_cpu.yaml --out runs/cifar10_cpu --jobs 2
# The paper's claim and its Figure 3 at CPU scale. Both recipes get the same size and length.
title: Both rules in a small ViT on CIFAR-10
settings:
  model.depth: 6
  model.compile: true  # the runs share one compilation
  optimizer.lr: 2e-3  # where each search starts
  data.holdout: 0.1  # so that the test images choose nothing
  data.augment.crop: pad
  stream.every_n_steps: 25
  trainer.max_epochs: 5
grid:
  recipe:
    paper: {base: ../cifar10_cpu.yaml}
    strong: {base: ../recipes/vit_fast_cifar10.yaml}
tune: {optimizer.lr: auto}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2, 3, 4]
test: true
