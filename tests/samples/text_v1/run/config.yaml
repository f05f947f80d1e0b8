# checksum: 2cd4307564d47f83
seed_everything: 0
init_from: null
checkpoint:
  every_minutes: 15.0
model:
  arch: gpt_nano
  width: 8
  depth: 1
  heads: 2
  positions: learned
  norm: layer
  mlp: gelu
  mlp_width: null
  bias: false
  tie_head: true
  dropout: 0.0
  rotary_base: 10000.0
  checkpointing: false
  decay_policy_parameters: false
  compile: false
  policy:
    class_path: orthores.policies.HyperConnections
    init_args:
      streams: 4
      mixing: free
      dynamic: true
      inner:
        class_path: orthores.policies.Orthogonal
        init_args:
          scope: feature
          eps: 1.0e-06
data:
  name: text
  root: /tmp/sample/text.txt
  column: text
  cache_dir: null
  context: 8
  tokenizer: characters
  vocab_size: null
  val_fraction: 0.1
  val_tokens: 8192
  batch_size: 8
  max_device_batch: null
  num_workers: null
optimizer:
  class_path: torch.optim.AdamW
  init_args:
    lr: 0.003
    betas:
    - 0.9
    - 0.99
    eps: 1.0e-08
    weight_decay: 0.1
    amsgrad: false
    maximize: false
    foreach: null
    capturable: false
    differentiable: false
    fused: null
layer_decay: null
schedule:
  class_path: orthores.training.WarmupCosine
  init_args:
    warmup_epochs: 0.0
    warmup_steps: 2
    final_lr: 0.0003
stream:
  enabled: true
  every_n_steps: 4
  num_images: 12
  statistics: []
trainer:
  logger: null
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
  max_epochs: null
  max_steps: 8
  check_val_every_n_epoch: 1
  accumulate_grad_batches: null
  limit_train_batches: null
  val_check_interval: 4
  overfit_batches: 0
  fast_dev_run: false
  max_time: null
  limit_val_batches: null
  limit_test_batches: null
  gradient_clip_val: 1.0
  sync_batchnorm: null
  benchmark: null
  default_root_dir: runs
  num_sanity_val_steps: 0
  log_every_n_steps: 50
  enable_model_summary: false
task:
  class_path: null
  init_args: {}
groups:
  no_decay:
    max_ndim: 1
    weight_decay: 0.0
  hidden:
    in_blocks: true
    ndim: 2
    optimizer: Muon
    options:
      adjust_lr_fn: match_rms_adamw
