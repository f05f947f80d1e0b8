# python train.py sweep configs/studies/probability.yaml --out runs/probability
# The paper's Figure 5: each site is orthogonal with probability p. 33 runs.
title: Accuracy against the probability of the orthogonal update
summary: best5  # the paper's score
base: ../recipes/vit_tiny_imagenet.yaml
settings: {model.policy: Stochastic}
grid:
  model.policy.p: [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
seeds: [0, 1, 2]
