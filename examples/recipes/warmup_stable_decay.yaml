# Warmup, a long plateau, and a 1-sqrt cooldown (Hägele et al., 2024). All numbers are illustrative.
# The rate does not depend on total until the cooldown, so a run can be made longer at no cost.
optimizer: {adamw: {beta2: 0.95}}
lr: 1e-3
weight_decay: 0.1
total: 20e9 tokens
schedule:
  - warmup: 2e8 tokens
  - hold
  - cooldown: 20%
rules:
  - {kind: [bias, norm], wd_mult: 0}
