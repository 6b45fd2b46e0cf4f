"""What two real gloo ranks do under Accelerate, Trainer and Lightning."""

import contextlib

import accelerate
import lightning
import torch
import transformers
from helpers import close, one_warning, refused
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks.jobs import PLAN, alone, assert_ranks_agree, gathered, sharded, train_half
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel as DDP
from torch_helpers import Net, assert_same_weights, batch

import lrplan.lightning
import lrplan.torch
import lrplan.transformers

KINDS = ("SHARDED_STATE_DICT", "FULL_STATE_DICT")
MORE_GROUPS = PLAN.replace(rules=[*PLAN.rules, {"kind": "bias", "lr_mult": 2}])
ALL_THAWED = PLAN.replace(layer_decay=None, rules=None)


@contextlib.contextmanager
def fsdp(kind, version=2):
    """Accelerate turns FSDP on only for accelerators, but from there its code runs on CPUs too."""
    state, process = accelerate.Accelerator(cpu=True).state, accelerate.PartialState()
    state.distributed_type = process.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=version,
        state_dict_type=kind,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Block"],
    )
    try:
        yield
    finally:
        state.distributed_type = process.distributed_type = accelerate.DistributedType.MULTI_CPU
        state.fsdp_plugin = None


class WithLoss(Net):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def trained(folder, plan, checkpoint=None, kind=None, version=2):
    options = {"per_device_train_batch_size": 2, "max_steps": 10, "disable_tqdm": True}
    options |= {"save_steps": 3, "save_strategy": "no" if checkpoint else "steps"}
    args = transformers.TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", **options)
    # Small enough to clip every update, in which a frozen layer must have no share.
    args.max_grad_norm = 0.01
    trainer = transformers.Trainer(WithLoss(), args, train_dataset=[{"x": x} for x in batch(0)])
    trainer.is_fsdp_enabled = bool(kind)
    with fsdp(kind, version) if kind else contextlib.nullcontext():
        if plan:
            lrplan.transformers.attach(trainer, plan)
        trainer.train(checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    assert isinstance(trainer.model, FSDPModule) == bool(kind)
    return gathered(trainer.model), trainer.optimizer


def counts(optimizer):
    """The distinct numbers of updates that Adam has given its tensors."""
    return {int(state["step"]) for state in optimizer.state.values()}


def assert_resumes_under_any_plan(resumed, whole):
    """`resumed(plan, step)` trains on to update 10. The stem thaws at update 4."""
    for step in (3, 6):
        assert_same_weights(resumed(PLAN, step)[0], whole)
    with one_warning("rule 3 added"):
        _, optimizer = resumed(MORE_GROUPS, 3)
    assert lrplan.torch.run_of(optimizer).lr("head.bias", 3) == close(0.014)
    assert counts(optimizer) == {6, 10}
    with one_warning("rule 2 removed"):
        assert counts(resumed(ALL_THAWED, 6)[1]) == {4, 6, 10}


def accelerate_counts_each_update_once(folder):
    accelerator, model = accelerate.Accelerator(cpu=True), Net()
    optimizer = lrplan.torch.optimizer(model, {"lr": 1e-3, "schedule": "linear"}, 100)
    model, optimizer = accelerator.prepare(model, optimizer)
    assert isinstance(model, DDP)
    train_half(model, optimizer, range(25))
    assert optimizer.param_groups[0]["lr"] == close(7.5e-4)


def accelerate_with_fsdp2_resumes_before_a_thaw(folder):
    def prepared():
        accelerator, model = accelerate.Accelerator(cpu=True), Net()
        return accelerator, *accelerator.prepare(model, lrplan.torch.optimizer(model, PLAN))

    for kind in KINDS:
        with fsdp(kind):
            accelerator, *job = prepared()
            train_half(*job, range(3))
            accelerator.save_state(folder / "accelerate" / kind)
            accelerator.wait_for_everyone()
            accelerator, *job = prepared()
            accelerator.load_state(folder / "accelerate" / kind)
            train_half(*job, range(3, 6))
        assert isinstance(job[0], FSDPModule)
        assert_same_weights(gathered(job[0]), alone(PLAN, 6)[0], 1e-5)


def trainer_resumes_exactly(folder):
    plan = PLAN.replace(schedule=[{"warmup": "8 samples"}, "linear"])
    whole, optimizer = trained(folder / "ddp", plan)
    assert lrplan.torch.run_of(optimizer).lr("head", 0) == 0.005
    assert_same_weights(whole, trained(folder / "ddp", plan, 3)[0])
    assert_ranks_agree([param.tolist() for param in whole.parameters()])


def trainer_with_fsdp2_resumes_under_any_plan(folder):
    unsharded, _ = trained(folder / "unsharded", PLAN)
    for kind in KINDS:
        whole, _ = trained(folder / kind, PLAN, kind=kind)
        assert_same_weights(whole, unsharded, 1e-5)
        assert_resumes_under_any_plan(
            lambda plan, step, kind=kind: trained(folder / kind, plan, step, kind), whole
        )


def trainer_with_fsdp2_takes_over_a_stock_checkpoint(folder):
    for kind in KINDS:
        trained(folder / "stock" / kind, None, kind=kind)
        with one_warning("takes over a run at update 6"):
            assert counts(trained(folder / "stock" / kind, ALL_THAWED, 6, kind)[1]) == {10}


def trainer_with_fsdp1_is_refused(folder):
    with refused("FSDP2"):
        trained(folder / "fsdp1", PLAN, kind=KINDS[0], version=1)


class Module(lightning.LightningModule):
    def __init__(self, plan):
        super().__init__()
        self.net, self.plan = Net(), plan

    def configure_model(self):
        sharded(self.net)

    def training_step(self, _):
        x = batch(self.global_step).chunk(2)[self.global_rank]
        return (self.net(x) - 1).square().mean()

    def configure_optimizers(self):
        return lrplan.lightning.optimizer(self, self.plan, self.net)


def fitted(folder, plan, step=None):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=0 if step else -1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ModelParallelStrategy(2, 1, save_distributed_checkpoint=folder.name == "sharded"),
        max_steps=10,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.utils.data.DataLoader(range(2))
    trainer.fit(module := Module(plan), data, ckpt_path=step and folder / f"step={step}.ckpt")
    return gathered(module.net), trainer.optimizers[0]


def lightning_with_fsdp2_resumes_under_any_plan(folder):
    for place in (folder / "lightning/sharded", folder / "lightning/full"):
        whole, _ = fitted(place, PLAN)
        assert_same_weights(whole, alone(PLAN, 10)[0], 1e-5)
        assert_resumes_under_any_plan(lambda *job, place=place: fitted(place, *job), whole)


def trainer_counts_a_split_batch_once(folder):
    class Counting(WithLoss):
        def forward(self, x):
            seen.append(len(x))
            return super().forward(x)

    for split in (False, True):
        seen, options = [], {"max_steps": 1, "disable_tqdm": True, "save_strategy": "no"}
        options |= {
            "per_device_train_batch_size": 2,
            "accelerator_config": {"split_batches": split},
        }
        args = transformers.TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", **options)
        trainer = transformers.Trainer(Counting(), args, train_dataset=[{"x": x} for x in batch(0)])
        lrplan.transformers.attach(trainer, {"lr": 1, "tuned_at": {"samples_per_update": 1}})
        trainer.train()
        assert seen == [1 if split else 2]
        assert lrplan.torch.run_of(trainer.optimizer).lr("head.bias") == close((2 * seen[0]) ** 0.5)
