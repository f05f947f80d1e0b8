# python train.py fit --config configs/recipes/resnetv2_cifar10.yaml
# Published top-1 (Table 2 of the paper): 95.26 ± 0.12, against 95.06 ± 0.15 under the linear rule.
base: base/resnetv2.yaml
data:
  name: cifar10
