# x + f + Gaussian noise, in training
model:
  policy:
    class_path: Noisy
    init_args: {std: 0.1}
