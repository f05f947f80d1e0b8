# python train.py fit --config configs/recipes/resnetv2_cifar100.yaml
# Published top-1 (Table 2 of the paper): 77.87 ± 0.27, against 77.67 ± 0.28 under the linear rule.
base: base/resnetv2.yaml
data:
  name: cifar100
