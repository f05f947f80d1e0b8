# python train.py fit --config configs/recipes/vit_tiny_imagenet.yaml
# Published top-1 (Table 2 of the paper): 52.57 ± 0.71, against 51.30 ± 0.40 under the linear rule.
base: base/vit.yaml
data:
  name: tiny_imagenet
  augment: {crop: resized, crop_scale: [0.8, 1.0]}
optimizer:
  init_args: {lr: 5e-4}
schedule:
  init_args: {final_lr: 5e-5}
