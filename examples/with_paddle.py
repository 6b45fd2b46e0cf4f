"""A PaddlePaddle loop under a plan."""

from pathlib import Path

import digits
import paddle
from paddle import nn

import lrplan.paddle

paddle.seed(0)
model = nn.Sequential(("body", nn.Linear(64, 64)), ("relu", nn.ReLU()), ("head", nn.Linear(64, 10)))
optimizer = lrplan.paddle.optimizer(model, Path(__file__).with_name("digits.yaml"), total=200)
print(optimizer.run)
for step in range(200):
    images, labels = map(paddle.to_tensor, digits.batch(step))
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()  # there is no scheduler to step
    optimizer.clear_grad()
digits.report(model(paddle.to_tensor(digits.TEST_IMAGES)).numpy())
