# SimCLR (Chen et al., 2020) on ImageNet at batch 4,096. The authors run one update more.
# Source: github.com/google-research/simclr, README.md, run.py, model_util.py and lars_optimizer.py.
optimizer: lars
lr: 4.8 # 0.3 for each 256 samples
weight_decay: 1e-6
total: 100 epochs
schedule:
  - linear: {length: 10 epochs, start: 0, to: 1}
  - cosine
trust: {decay_in_gradient: true}
rules:
  - {kind: [bias, norm], wd_mult: 0, trust: false}
