# "Attention Is All You Need" (Vaswani et al., 2017), the base model. The numbers are the paper's.
# The rate rises for 4,000 updates, then falls as the inverse square root of the step.
optimizer: {adam: {beta1: 0.9, beta2: 0.98, eps: 1e-9}}
lr: {paddle.noam_decay: {d_model: 512, warmup_steps: 4000}}
