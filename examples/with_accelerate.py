"""An Accelerate loop under a plan. It counts updates alike on any number of processes."""

import digits
from accelerate import Accelerator
from torch.utils.data import DataLoader
from torch_model import DATA, PLAN, Model, held_out_logits

import lrplan.torch

accelerator, model = Accelerator(gradient_accumulation_steps=2), Model()
optimizer = lrplan.torch.optimizer(model, PLAN, total=200)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(DATA, batch_size=32))
run = lrplan.torch.run_of(optimizer)
while run.step < run.total:
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    accelerator.print(run.step, run.rates())
digits.report(held_out_logits(model))
