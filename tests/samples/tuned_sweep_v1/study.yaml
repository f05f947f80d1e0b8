tune: {optimizer.lr: [0.001, 0.01]}
arms:
  linear: {model.policy: Linear}
seeds: [0]
