model: {width: 4, depth: 1, heads: 1, patch_size: 4}
data: {subset: 32, val_subset: 20, batch_size: 8}
stream: {num_images: 2}
trainer: {max_epochs: 2, accelerator: cpu, logger: false}
