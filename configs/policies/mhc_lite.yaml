# mHC-lite: the streams' mixing is a convex mix of permutations (arXiv 2601.05732)
model:
  policy:
    class_path: HyperConnections
    init_args: {mixing: permutations}
