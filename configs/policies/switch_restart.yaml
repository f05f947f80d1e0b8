# Linear, then orthogonal; the optimizer and the schedule restart
model:
  policy:
    class_path: Switch
    init_args: {before: Linear, after: Orthogonal, epoch: 150, restart: true}
