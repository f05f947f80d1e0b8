# checksum: f3db07167e98659f
seed_everything: 0
init_from: null
checkpoint:
  every_minutes: 15.0
budget:
  tokens: null
  tokens_per_parameter: null
  flops: null
model:
  arch: gpt_nano
  width: 4
  depth: 1
  heads: 1
  positions: learned
  norm: layer
  mlp: gelu
  mlp_width: null
  bias: false
  tie_head: true
  dropout: 0.0
  rotary_base: 10000.0
  kv_heads: null
  qk_norm: false
  xavier: true
  checkpointing: false
  decay_policy_parameters: false
  compile: false
  policy:
    class_path: orthores.policies.PeriNorm
    init_args:
      inner:
        class_path: orthores.policies.Linear
        init_args: {}
      norm_embedding: null
data:
  name: text
  root: /tmp/old/tests/samples/text_v1/text.txt
  column: text
  join_rows: false
  cache_dir: null
  context: 8
  tokenizer: characters
  vocab_size: null
  val_fraction: 0.1
  val_tokens: 8192
  holdout: null
  batch_size: 8
  max_device_batch: null
  num_workers: null
optimizer:
  class_path: torch.optim.SGD
  init_args:
    lr: 0.5
    momentum: 0.0
    dampening: 0.0
    weight_decay: 0.1
    nesterov: false
    maximize: false
    foreach: null
    differentiable: false
    fused: null
layer_decay: null
policy_lr_scale: 1.0
schedule:
  class_path: orthores.training.WarmupCosine
  init_args:
    warmup_epochs: 0.0
    warmup_steps: 1
    final_lr: 0.0003
stream:
  enabled: false
  every_n_steps: 20
  num_images: 12
  statistics: []
trainer:
  logger: null
  callbacks: null
  enable_progress_bar: null
  gradient_clip_algorithm: null
  deterministic: null
  inference_mode: true
  profiler: null
  detect_anomaly: false
  accelerator: auto
  devices: null
  num_nodes: null
  strategy: auto
  precision: 32-true
  max_epochs: null
  max_steps: 3
  check_val_every_n_epoch: 1
  accumulate_grad_batches: null
  limit_train_batches: null
  val_check_interval: 3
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
