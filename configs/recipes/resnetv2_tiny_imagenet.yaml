# python train.py fit --config configs/recipes/resnetv2_tiny_imagenet.yaml
# Published top-1 (Table 2 of the paper): 62.65 ± 0.14, against 62.04 ± 0.29 under the linear rule.
base: base/resnetv2.yaml
data:
  name: tiny_imagenet
  augment: {crop: resized}
