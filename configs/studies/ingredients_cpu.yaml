# python train.py sweep configs/studies/ingredients_cpu.yaml --out runs/ingredients_cpu --jobs 2 --data.root DIR
# From nanoGPT's recipe to the strong one on the novels. Each step keeps those before it.
title: Which ingredient takes the orthogonal rule's lead
base: ../novels.yaml
settings:
  model.width: 48
  optimizer.lr: 0.01  # where each search starts
  data.batch_size: 16
  schedule.warmup_steps: 500
  stream.every_n_steps: 250
  trainer.max_steps: 2470
  trainer.val_check_interval: 2470
  trainer.precision: auto
grid:
  recipe:
    1_nanogpt: {}
    2_rotary: &rotary {model.positions: rotary}
    3_start: &start {<<: *rotary, model.tie_head: false, model.init: fan_in}
    4_muon: &muon
      <<: *start
      groups.hidden:
        {in_blocks: true, ndim: 2, lr_scale: 1.25, weight_decay: 0, optimizer: Muon,
         options: {momentum: 0.9, square_blocks: true}}
    5_strong:
      <<: *muon
      model: {mlp: relu2, smear: 3}
      optimizer: {betas: [0.8, 0.95], weight_decay: 0.0}
      groups.embedding: {match: token_embed.weight, lr_scale: 4}
      groups.head: {match: head.weight, lr_scale: 0.15}
      schedule: {class_path: WarmupStableDecay, warmup_steps: 0, decay_fraction: 0.6}
      trainer.gradient_clip_val: null
tune: {optimizer.lr: auto}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1, 2, 3, 4, 5, 6, 7]
