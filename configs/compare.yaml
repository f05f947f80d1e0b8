# What `python train.py compare RULE` trains, unless it is given another --config.
# The strong recipe on the bytes of Python's standard library, of which no window is read twice.
base: recipes/base/gpt_fast.yaml
model: {arch: gpt_nano, width: 64, depth: 4, heads: 2, smear: 3}
data:
  name: python_library
  context: 64
  batch_size: 16
  val_tokens: 131072
stream:
  every_n_steps: 100
trainer:
  max_steps: 1000
