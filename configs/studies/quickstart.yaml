# python train.py sweep configs/studies/quickstart.yaml --out runs/quickstart --jobs 2
# Both rules on the bundled digits. 4 runs, no download, a few minutes on a CPU.
title: Linear and orthogonal updates on digits
base: ../quickstart.yaml
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
seeds: [0, 1]
