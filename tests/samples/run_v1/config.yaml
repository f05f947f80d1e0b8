seed_everything: 0
init_from: null
checkpoint:
  every_minutes: 15.0
model:
  patch_size: 4
  width: 8
  depth: 1
  heads: 2
  stem: null
  final_norm: null
  drop_path: 0.0
  init: default
  checkpointing: false
  pretrained: false
  arch: vit_nano
  policy:
    class_path: orthores.policies.StreamScale
    init_args:
      inner:
        class_path: orthores.policies.Stochastic
        init_args:
          p: 0.5
          scope: feature
          eps: 1.0e-06
  label_smoothing: 0.0
  decay_policy_parameters: false
  compile: false
data:
  name: digits
  root: null
  batch_size: 16
  max_device_batch: null
  image_size: null
  num_workers: null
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
  subset: 64
  val_subset: 21
  split_seed: 0
  cache_dir: null
  download: true
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.001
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
schedule:
  class_path: orthores.training.WarmupCosine
  init_args:
    warmup_epochs: 0.0
    final_lr: 0.0
stream:
  enabled: true
  every_n_steps: 3
  num_images: 4
trainer:
  accelerator: cpu
  logger: null
  callbacks: null
  fast_dev_run: false
  max_steps: -1
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  check_val_every_n_epoch: 1
  enable_progress_bar: null
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  profiler: null
  detect_anomaly: false
  devices: null
  num_nodes: null
  strategy: auto
  precision: 32-true
  max_epochs: 2
  accumulate_grad_batches: null
  sync_batchnorm: null
  default_root_dir: runs
  num_sanity_val_steps: 0
  log_every_n_steps: 50
  enable_model_summary: false
