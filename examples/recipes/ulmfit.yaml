# ULMFiT (Howard and Ruder, 2018): each layer at 1/2.6 of the one above, one more layer thawed each
# epoch, under a slanted triangle. The numbers are the paper's; the total is illustrative.
optimizer: {adam: {beta1: 0.7, beta2: 0.99}}
lr: 0.01
total: 10 epochs
schedule: [{linear: {length: 10%, start: 0.03125, to: 1}}, {linear: {to: 0.03125}}]
layer_decay: 0.3846153846
thaw: {every: 1 epoch}
