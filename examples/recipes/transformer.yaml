# "Attention Is All You Need" (Vaswani et al., 2017), the base model. The rate rises for 4,000
# updates, then falls as the inverse square root of the step.
# Source: github.com/tensorflow/tensor2tensor, utils/learning_rate.py, and transformer_base_v1 in
# models/transformer.py.
optimizer: {adam: {beta1: 0.9, beta2: 0.98, eps: 1e-9}}
lr: {paddle.noam_decay: {d_model: 512, warmup_steps: 4000}}
