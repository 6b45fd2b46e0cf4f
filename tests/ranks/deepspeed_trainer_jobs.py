"""DeepSpeed on two ranks through Accelerate, Trainer and Lightning, against one process."""

import contextlib

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import close, one_warning, refused
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from ranks.deepspeed_jobs import (
    CLIP,
    PLAN,
    STAGES,
    alone,
    assert_equal,
    case,
    config,
    loss_of,
    rate_of,
    run_of,
    tripled_from,
)
from torch_helpers import Net, batch

import lrplan.lightning
import lrplan.torch
import lrplan.transformers

OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
UNSIZED = PLAN.replace(total=None)


@contextlib.contextmanager
def accelerate_anew():
    """Without a GPU it would take each of DeepSpeed's ranks for the only process."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    found = ("gloo", accelerate.DistributedType.MULTI_CPU)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
        patch.setattr(accelerate.PartialState, "_prepare_backend", lambda *_: found)
        try:
            yield
        finally:
            transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def accelerate_equals_one_process_and_resumes(folder):
    def trained(stage, steps, **more):
        with accelerate_anew():
            plugin = accelerate.DeepSpeedPlugin(config(stage, **more), zero3_init_flag=False)
            accelerator = accelerate.Accelerator(
                deepspeed_plugin=plugin, gradient_accumulation_steps=2
            )
            model = Net()
            engine, optimizer = accelerator.prepare(model, lrplan.torch.optimizer(model, PLAN))
            if steps.start:
                accelerator.load_state(folder / "accelerate")
            for step in steps:
                for x in batch(step).chunk(2)[dist.get_rank()].chunk(2):
                    with accelerator.accumulate(engine):
                        accelerator.backward(loss_of(engine, x))
                        optimizer.step()
                        optimizer.zero_grad()
            accelerator.save_state(folder / "accelerate")
            assert run_of(optimizer).step == steps.stop
            return model

    for stage in STAGES:
        with case(stage):
            trained(stage, range(3))
            assert_equal(trained(stage, range(3, 8)), alone())
    with refused("DeepSpeedCPUAdam", "has replaced", "zero_force_ds_cpu_optimizer"):
        trained(2, range(1), zero=OFFLOAD)


class Model(Net):
    spoils = ()  # the calls in which the loss overflows

    def forward(self, x):
        self.calls = getattr(self, "calls", -1) + 1
        loss = loss_of(super().forward, x)
        return {"loss": loss * torch.inf if self.calls in self.spoils else loss}


def trainer_for(folder, stage, plan=UNSIZED, attach=None, settings=None, **more):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 8}
    options |= {"save_steps": 3, "logging_steps": 1, "disable_tqdm": True, "max_grad_norm": CLIP}
    options |= {"train_sampling_strategy": "sequential", "deepspeed": settings or config(stage)}
    args = transformers.TrainingArguments(folder, **options | more)
    data = [{"x": x} for step in range(8) for x in batch(step)]
    trainer = transformers.Trainer(Model(), args, train_dataset=data)
    if plan:
        lrplan.transformers.attach(trainer, plan, **attach or {})
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def trainer_equals_one_process_and_resumes_under_a_new_rate(folder):
    for stage in STAGES:
        place = folder / f"trainer-{stage}"
        with case(stage), accelerate_anew():
            trainer = trainer_for(place, stage, attach={"monitor": 1})
            trainer.train()
            assert trainer.args.world_size == 2
            assert trainer.model_wrapped.zero_optimization_stage() == stage
            assert_equal(trainer.model, alone())
            assert logged(trainer, "learning_rate") == close(
                [rate_of("head.b", s) for s in range(8)]
            )
            moved = (alone(8)["head.bias"] - alone(7)["head.bias"]).square().mean().sqrt()
            assert logged(trainer, "update_rms/head.bias")[-1] == close(moved.item(), 1e-3)
        with case(stage), accelerate_anew():
            trainer = trainer_for(place, stage, UNSIZED.replace(lr=0.03), save_strategy="no")
            with one_warning("lr"):
                trainer.train(str(place / "checkpoint-3"))
            assert_equal(trainer.model, alone(rate=tripled_from(3)))


def trainer_resumes_after_a_skipped_update(folder):
    def trained(checkpoint):
        with accelerate_anew():
            trainer = trainer_for(folder / "skips", 2, settings=config(2))
            trainer.model.spoils = () if checkpoint else (2,)
            trainer.train(checkpoint)
            assert run_of(trainer.optimizer).step == 7
            return trainer.model.state_dict()

    whole = trained(None)
    torch.testing.assert_close(trained(str(folder / "skips/checkpoint-3")), whole, rtol=0, atol=0)


def trainer_takes_over_its_own_stock_checkpoint(folder):
    stock = {"learning_rate": 0.01, "weight_decay": 0.1, "lr_scheduler_type": "linear"}
    with accelerate_anew():
        (whole := trainer_for(folder / "stock-trainer", 2, None, **stock)).train()
    with accelerate_anew():
        keep = {"keep_optimizer": True}
        trainer = trainer_for(folder / "stock-trainer", 2, {"schedule": "linear"}, keep, **stock)
        with one_warning("takes over a run at update 3"):
            trainer.train(str(folder / "stock-trainer/checkpoint-3"))
    assert_equal(trainer.model, whole.model.state_dict())


def trainer_refuses_a_config_with_an_optimizer_or_a_scheduler(folder):
    for section, kind in [("optimizer", "AdamW"), ("scheduler", "WarmupLR")]:
        with accelerate_anew(), refused("config", f'"{section}"'):
            trainer_for(folder, 2, settings={**config(2), section: {"type": kind, "params": {}}})


class OnTheCpu(DeepSpeedStrategy):
    """The strategy insists on CUDA, but past that its code runs on CPUs too."""

    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()  # the process group exists already


class Module(lightning.LightningModule):
    def __init__(self, plan):
        super().__init__()
        self.net, self.plan = Net(), plan

    def training_step(self, _, index):
        x = batch(self.global_step).chunk(2)[self.global_rank].chunk(2)[index % 2]
        return loss_of(self.net, x)

    def configure_optimizers(self):
        return lrplan.lightning.optimizer(self, self.plan, self.net, monitor=7)


def fitted(folder, stage, plan, step=None):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=0 if step else -1)
    settings = config(stage)
    del settings["gradient_accumulation_steps"]
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=OnTheCpu(
            config=settings, parallel_devices=[torch.device("cpu", i) for i in (0, 1)]
        ),
        max_steps=8,
        accumulate_grad_batches=2,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.utils.data.DataLoader(range(4))
    trainer.fit(module := Module(plan), data, ckpt_path=step and folder / f"step={step}.ckpt")
    assert trainer.callback_metrics["learning_rate"] == close(plan.lr / 4, 1e-6)
    return module.net


def lightning_equals_one_process_and_resumes_under_a_new_rate(folder):
    for stage in STAGES:
        with case(stage):
            place = folder / f"lightning-{stage}"
            assert_equal(fitted(place, stage, UNSIZED), alone())
            with one_warning("lr"):
                resumed = fitted(place, stage, UNSIZED.replace(lr=0.03), 3)
            assert_equal(resumed, alone(rate=tripled_from(3)))
