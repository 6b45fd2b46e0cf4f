# Warmup, a long plateau, and a 1-sqrt cooldown (Hägele et al., 2024). The lengths are illustrative.
# The rate does not depend on total until the cooldown, so a run can be made longer at no cost.
# The authors also clip the gradient's norm at 1, which is left to your loop.
# Source: github.com/epfml/schedules-and-scaling, under src: optim/utils.py, main.py,
# config/base.py and models/base.py.
optimizer: {adamw: {beta2: 0.95}}
lr: 1e-3
weight_decay: 0.1
total: 20e9 tokens
schedule:
  - linear: {length: 2e8 tokens, start: 0.01, to: 1}
  - hold
  - cooldown: 20%
rules:
  - {kind: [bias, norm, embedding], wd_mult: 0}
