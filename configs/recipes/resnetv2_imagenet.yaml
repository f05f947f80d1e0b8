# python train.py fit --config configs/recipes/resnetv2_imagenet.yaml --data.root DIR
# The paper trains no ResNet on ImageNet-1k: this is its TinyImageNet recipe with the ImageNet stem.
base: base/resnetv2.yaml
data:
  name: imagenet
  augment: {crop: resized}
