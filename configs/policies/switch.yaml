# Linear, then orthogonal; the optimizer and the schedule continue
model:
  policy:
    class_path: Switch
    init_args: {before: Linear, after: Orthogonal, epoch: 150}
