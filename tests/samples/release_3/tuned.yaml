base: tiny.yaml
arms: {linear: {model.policy: Linear}}
tune: {optimizer.lr: [0.001, 0.01]}
