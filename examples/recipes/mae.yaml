# Fine-tuning a masked autoencoder's ViT-B (He et al., 2021). For ViT-L and ViT-H the authors take
# twice this rate, a layer decay of 0.75 and 50 epochs.
# Source: github.com/facebookresearch/mae, FINETUNE.md, main_finetune.py, util/lr_sched.py and
# util/lr_decay.py.
optimizer: adamw
lr: 2e-3 # 5e-4 for each 256 samples, at batch 1,024
weight_decay: 0.05
total: 100 epochs
schedule:
  - linear: {length: 5 epochs, start: 0, to: 1}
  - cosine: {to: 5e-4} # a rate of 1e-6 at the head
layer_decay: 0.65
rules:
  - {kind: [bias, norm, vector, embedding], wd_mult: 0} # the class and position tokens too
