# N(a x + F(x)), from smaller initial weights (arXiv 2203.00555)
model:
  policy:
    class_path: PostNorm
    init_args: {deep: true}
