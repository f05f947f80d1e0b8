# python train.py sweep configs/studies/reviewers_cpu.yaml --out runs/reviewers_cpu
# What reviewers ask for after training: the test score, a k-NN, a linear probe, calibration and
# corrupted images. CIFAR-10-C must be unpacked into data/CIFAR-10-C first. 6 short runs.
title: Two rules after training on a part of CIFAR-10
base: ../cifar10_cpu.yaml
settings:
  data.holdout: 0.1  # so that the test images choose nothing
  data.subset: 10000
  trainer.max_epochs: 4
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2]
features: {split: test}  # its top-1 is the test score
test:
  noise: {data.name: cifar10_c, data.corruption: gaussian_noise, data.severity: 3}
  contrast: {data.name: cifar10_c, data.corruption: contrast, data.severity: 3}
