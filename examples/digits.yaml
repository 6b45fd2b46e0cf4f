# One plan for the short examples, in every framework. Each model has a `body` and a `head`.
optimizer: adamw
lr: 0.02
weight_decay: 0.01
schedule: [{warmup: 10%}, cosine]
rules:
  - {name: body, match: body, lr_mult: 0.5, frozen_until: 5}
  - {kind: bias, wd_mult: 0}
