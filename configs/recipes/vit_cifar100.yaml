# python train.py fit --config configs/recipes/vit_cifar100.yaml
# Published top-1 (Table 2 of the paper): 73.86 ± 0.31, against 71.92 ± 0.24 under the linear rule.
base: base/vit.yaml
data:
  name: cifar100
