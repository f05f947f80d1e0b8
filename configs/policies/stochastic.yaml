# Orthogonal with probability p, drawn per site and step
model:
  policy:
    class_path: Stochastic
    init_args: {p: 0.5}
