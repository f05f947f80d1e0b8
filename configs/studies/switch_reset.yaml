# python train.py sweep configs/studies/switch_reset.yaml --out runs/switch_reset
# The paper's Table 5: 300 epochs of one rule, then 300 of another, with the optimizer and the
# schedule restarted. 36 runs. To shorten it, set --model.policy.epoch with --trainer.max_epochs.
title: Switching rules, with a restart
summary: best5  # the paper's score
settings:
  model.policy: Switch
  model.policy.epoch: 300
  model.policy.restart: true
  trainer.max_epochs: 600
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
