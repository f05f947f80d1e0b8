# What the strong GPT recipes share. Run one of the files in the folder above.
# The ingredients are those of Keller Jordan's modded-nanogpt and Andrej Karpathy's nanochat,
# without their tricks on the stream, which are residual rules.
model:
  policy: Linear
  positions: rotary
  mlp: relu2
  tie_head: false
  init: fan_in
  compile: auto
# This rate is that of the gains and of a rule's own parameters. The others are multiples of it.
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.02, betas: [0.8, 0.95], weight_decay: 0.0}
groups:
  hidden:
    in_blocks: true
    ndim: 2
    lr_scale: 1.25
    optimizer: Muon
    options: {momentum: 0.9, square_blocks: true}
  embedding: {match: token_embed.weight, lr_scale: 4}
  head: {match: head.weight, lr_scale: 0.15}
schedule:
  class_path: WarmupStableDecay
  init_args: {decay_fraction: 0.6}
stream:
  num_images: 12
trainer:
  precision: auto
