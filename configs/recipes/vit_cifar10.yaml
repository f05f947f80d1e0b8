# python train.py fit --config configs/recipes/vit_cifar10.yaml
# Published top-1 (Table 2 of the paper): 90.61 ± 0.21, against 89.82 ± 0.34 under the linear rule.
base: base/vit.yaml
data:
  name: cifar10
