# python train.py fit --config configs/recipes/vit_imagenet.yaml --data.root DIR
# Published top-1 (Table 2 of the paper): 72.53 ± 0.49, against 70.76 ± 0.26 under the linear rule.
base: base/vit.yaml
data:
  name: imagenet
  batch_size: 4096
  augment: {crop: resized, randaugment_magnitude: 9}
optimizer:
  init_args: {lr: 5e-4}
schedule:
  init_args: {final_lr: 5e-5}
