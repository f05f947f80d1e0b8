# checksum: 2733655b4b6c9023
seed_everything: 0
init_from: null
checkpoint:
  every_minutes: 15.0
budget:
  tokens: null
  tokens_per_parameter: null
  flops: null
model:
  arch: vit_nano
  patch_size: 4
  width: 4
  depth: 1
  heads: 1
  stem: null
  final_norm: null
  drop_path: 0.0
  init: default
  checkpointing: false
  pretrained: false
  pool: token
  label_smoothing: 0.0
  decay_policy_parameters: false
  compile: false
  policy:
    class_path: orthores.policies.Linear
    init_args: {}
data:
  name: digits
  batch_size: 8
  max_device_batch: null
  num_workers: null
  root: null
  image_size: null
  augment:
    crop: none
    crop_padding: 4
    crop_scale:
    - 0.08
    - 1.0
    crop_ratio:
    - 0.75
    - 1.3333333333333333
    flip: false
    randaugment_ops: 0
    randaugment_magnitude: 9
    color_jitter:
    - 0.0
    - 0.0
    - 0.0
    - 0.0
    erase_probability: 0.0
    mixup: 0.0
    cutmix: 0.0
  holdout: 0.0
  val_fraction: 0.1
  subset: 32
  val_subset: 20
  split_seed: 0
  cache_dir: null
  download: true
  value_range: null
  color_profiles: false
  fast_decode: false
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.01
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.01
    amsgrad: false
    maximize: false
    foreach: null
    capturable: false
    differentiable: false
    fused: null
layer_decay: null
policy_lr_scale: 1.0
schedule:
  class_path: orthores.training.WarmupCosine
  init_args:
    warmup_epochs: 0.0
    warmup_steps: null
    final_lr: 0.0
stream:
  enabled: true
  every_n_steps: 100
  num_images: 2
  statistics: []
trainer:
  logger: false
  callbacks: null
  enable_progress_bar: false
  gradient_clip_algorithm: null
  deterministic: null
  inference_mode: true
  profiler: null
  detect_anomaly: false
  accelerator: cpu
  devices: null
  num_nodes: null
  strategy: auto
  precision: 32-true
  max_epochs: 2
  max_steps: -1
  check_val_every_n_epoch: 1
  accumulate_grad_batches: null
  limit_train_batches: null
  val_check_interval: null
  overfit_batches: 0
  fast_dev_run: false
  max_time: null
  limit_val_batches: null
  limit_test_batches: null
  gradient_clip_val: null
  sync_batchnorm: null
  benchmark: null
  default_root_dir: runs
  num_sanity_val_steps: 0
  log_every_n_steps: 50
  enable_model_summary: false
task:
  class_path: null
  init_args: {}
groups: {}
