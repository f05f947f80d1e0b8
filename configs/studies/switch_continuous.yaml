# python train.py sweep configs/studies/switch_continuous.yaml --out runs/switch_continuous
# The paper's Table 6: the rule changes at epoch 150 of 300, and nothing restarts. 36 runs.
# To shorten it, set --model.policy.epoch with --trainer.max_epochs.
title: Switching rules, without a restart
summary: best5  # the paper's score
settings:
  model.policy: Switch
  model.policy.epoch: 150
grid:
  data:
    cifar10: {base: ../recipes/vit_cifar10.yaml}
    cifar100: {base: ../recipes/vit_cifar100.yaml}
    tiny_imagenet: {base: ../recipes/vit_tiny_imagenet.yaml}
arms:
  L-L: {model.policy.before: Linear, model.policy.after: Linear}
  L-O: {model.policy.before: Linear, model.policy.after: Orthogonal}
  O-L: {model.policy.before: Orthogonal, model.policy.after: Linear}
  O-O: {model.policy.before: Orthogonal, model.policy.after: Orthogonal}
seeds: [0, 1, 2]
