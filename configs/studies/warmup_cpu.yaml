# python train.py sweep configs/studies/warmup_cpu.yaml --out runs/warmup_cpu --jobs 2 --data.root DIR
# Two suspects for the scatter of the orthogonal rule's seeds: the short warm-up, and the first
# site, whose stream is the bare embedding. 36 runs.
title: Warm-up and the first site, on the novels
summary: best
base: ../novels.yaml
grid:
  schedule.warmup_steps: [100, 400]
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
  first_linear:
    model.policy:
      class_path: PerLayer
      init_args: {blocks: [0], kinds: [attn], inside: Linear, outside: Orthogonal}
seeds: [0, 1, 2, 3, 4, 5]
