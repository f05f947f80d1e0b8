# A post-norm and a pre-norm stream side by side (arXiv 2602.08064)
model:
  policy: SiameseNorm
