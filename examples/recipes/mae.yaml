# Fine-tuning a masked autoencoder's ViT-B (He et al., 2021), with the paper's numbers.
optimizer: adamw
lr: 4e-3 # 1e-3 for each 256 samples, at batch 1,024
weight_decay: 0.05
total: 100 epochs
schedule:
  - linear: {length: 5 epochs, start: 0, to: 1}
  - cosine
layer_decay: 0.75
rules:
  - {kind: [bias, norm, embedding], wd_mult: 0} # the class and position tokens too
