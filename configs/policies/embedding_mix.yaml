# The embedding is mixed back in before each block, as in modded-nanogpt
model:
  policy: EmbeddingMix
