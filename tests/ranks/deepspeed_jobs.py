"""What two real gloo ranks do under DeepSpeed. `tests/peers/test_deepspeed.py` runs them.

The oracle is one process with a stock optimizer, whose rates and freezing are written out here.
"""

import contextlib
import functools
import math
import sys

import deepspeed
import torch
import torch.distributed as dist
from helpers import close, one_warning, refused
from torch import nn
from torch_helpers import Net, batch

import lrplan
import lrplan.torch

# Its own all-reduce spins while it waits, for ever if the other rank has failed.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# Torch computes in float16 on any CPU, but DeepSpeed asks for one that does it fast.
deepspeed.get_accelerator().is_fp16_supported = lambda: True

STAGES = (0, 1, 2, 3)
CLIP = 0.5  # some updates are clipped, and a frozen layer must have no share in that
PLAN = lrplan.Plan(
    lr=0.01,
    weight_decay=0.1,
    total=8,
    schedule="linear",
    layer_decay=0.5,
    optimizer={"adamw": {"beta2": 0.9, "eps": 1e-3}},  # an eps at which clipping shows
    rules=[
        {"match": "stem", "frozen_until": 4},
        {"match": "blocks.0.norm", "frozen": True},
        {"match": "head.weight", "frozen_after": 5},
        {"match": "head.bias", "lr_mult": 2, "weight_decay": 0},
    ],
)
BARE = {key: value for key, value in PLAN.to_dict().items() if key != "optimizer"}
UNFROZEN = PLAN.replace(rules=PLAN.rules[-1:])


def rate_of(name, step, freezes=True):
    frozen = {"stem": step < 4, "blocks.0.norm": True, "head.weight": step >= 5}
    if freezes and any(name.startswith(part) and is_so for part, is_so in frozen.items()):
        return None
    factors = {"stem": 1 / 8, "blocks.0": 1 / 4, "blocks.1": 1 / 2, "head.w": 1, "head.b": 2}
    return 0.01 * next(f for part, f in factors.items() if name.startswith(part)) * (1 - step / 8)


def tripled_from(since):
    def tripled(name, step):
        rate = rate_of(name, step)
        return rate and rate * (3 if step >= since else 1)

    return tripled


def loss_of(model, x):
    return (model(x).float() - 1).square().mean()


def alone(steps=8, rate=rate_of, kind=None, batches=batch):
    model = Net()
    kind = kind or functools.partial(torch.optim.AdamW, betas=(0.9, 0.9), eps=1e-3)
    named = dict(model.named_parameters())
    optimizers = {
        name: kind([{"params": [weight], "weight_decay": 0.1 * (name != "head.bias")}])
        for name, weight in named.items()
    }
    for step in range(steps):
        loss_of(model, batches(step)).backward()
        training = [name for name in named if rate(name, step) is not None]
        nn.utils.clip_grad_norm_([named[name] for name in training], CLIP)
        for name in training:
            optimizers[name].param_groups[0]["lr"] = rate(name, step)
            optimizers[name].step()
        model.zero_grad()
    return weights_of(model)


def weights_of(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: p.detach().float().clone() for name, p in model.named_parameters()}


def assert_equal(model, expected, tolerance=1e-6):
    torch.testing.assert_close(weights_of(model), expected, rtol=0, atol=tolerance)


def config(stage, zero=None, **more):
    sizes = {"reduce_bucket_size": 30, "allgather_bucket_size": 100, "sub_group_size": 5}
    sizes |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 10}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, **sizes, **(zero or {})},
        **more,
    }


def engine_for(stage, plan=PLAN, model=None, optimizer=None, zero=None, **more):
    model = model or Net()
    optimizer = optimizer or lrplan.torch.optimizer(model, plan)
    settings = config(stage, zero, **more)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]


def train(engine, steps, spoil=False):
    for step in steps:
        for x in batch(step).chunk(2)[dist.get_rank()].chunk(2):
            loss = loss_of(engine, x.to(engine.get_data_types()[0]))
            engine.backward(loss * math.inf if spoil and dist.get_rank() else loss)
            engine.step()
    return engine


run_of = lrplan.torch.run_of


@contextlib.contextmanager
def case(*what):
    try:
        yield
    except BaseException as error:
        raise AssertionError(f"in the case {what}") from error


def every_stage_equals_one_process(folder):
    for stage in STAGES:
        with case(stage):
            engine = train(engine_for(stage), range(3))
            engine.save_checkpoint(folder / f"stage-{stage}")
            assert engine.optimizer.run.step == 3
            assert max(engine.get_lr()) == close(rate_of("head.bias", 3))
            assert_equal(train(engine, range(3, 8)).module, alone())


def a_resume_is_exact_and_obeys_a_new_rate(folder):
    for stage in STAGES:
        with case(stage):
            engine = engine_for(stage)
            _, client_state = engine.load_checkpoint(folder / f"stage-{stage}")
            assert "lrplan" not in client_state
            assert_equal(train(engine, range(3, 8)).module, alone())
            engine.load_checkpoint(folder / f"stage-{stage}")  # back to before the thaw
            assert_equal(train(engine, range(3, 8)).module, alone())
            engine = engine_for(stage, PLAN.replace(lr=0.03))
            with one_warning("lr"):
                engine.load_checkpoint(folder / f"stage-{stage}")
            assert_equal(train(engine, range(3, 8)).module, alone(rate=tripled_from(3)))


def numbers_may_change_so_that_groups_join_or_part(folder):
    def flat(name, step):
        rate = rate_of(name, step, freezes=False)
        return 0.01 * (1 - step / 8) if 2 <= step < 4 else rate

    level = UNFROZEN.replace(
        layer_decay=1, rules=[{"match": "head.bias", "lr_mult": 1, "weight_decay": 0}]
    )
    train(engine_for(2, UNFROZEN), range(2)).save_checkpoint(folder / "parted")
    engine = engine_for(2, level)
    engine.load_checkpoint(folder / "parted")
    run_of(train(engine, range(2, 4))).change(UNFROZEN)
    assert_equal(train(engine, range(4, 8)).module, alone(rate=flat))


def adjustments_and_edited_options_travel(folder):
    def halved(name, step):
        rate = rate_of(name, step)
        return rate and rate * (0.5 if step >= 2 and name.startswith("head") else 1)

    plan = PLAN.replace(optimizer={"adamw": {"beta2": 0.9}})
    for stage in (1, 3):
        with case(stage):
            engine = engine_for(stage, plan)
            for group in engine.optimizer.param_groups:
                group["eps"] = 1e-3
            run_of(train(engine, range(2))).scale(0.5, match="head")
            train(engine, [2]).save_checkpoint(folder / "adjusted", client_state={"mine": 1})
            engine = engine_for(stage, plan)
            assert engine.load_checkpoint(folder / "adjusted")[1]["mine"] == 1
            assert_equal(train(engine, range(3, 8)).module, alone(rate=halved))


# At stage 0, DeepSpeed divides the gradients by a scale that it did not multiply the loss by.
HALF = {"fp16": {"enabled": True, "loss_scale": 1}}
SCALED = {"fp16": {"enabled": True, "initial_scale_power": 4}}
BRAIN = {"bf16": {"enabled": True, "check_grad_overflow": True}}
OWN_BF16_OPTIMIZER = {**BRAIN, "data_types": {"grad_accum_dtype": "fp32"}}


def masters_of(engine):
    if not engine.zero_optimization():
        pairs = zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True)
        masters = {low: high for pair in pairs for low, high in zip(*pair, strict=True)}
        return {name: masters[p].detach().clone() for name, p in engine.module.named_parameters()}
    named = engine.module.named_parameters()
    return {name: deepspeed.utils.safe_get_full_fp32_param(p).clone() for name, p in named}


def a_skipped_update_is_not_counted(folder):
    cases = [(stage, precision) for precision in (HALF, BRAIN) for stage in STAGES]
    for stage, precision in [*cases, (1, OWN_BF16_OPTIMIZER), (2, SCALED), (2, {}), (3, {})]:
        with case(stage, precision):
            engine = engine_for(stage, **precision)
            start = masters_of(engine)
            # Not even DeepSpeed's first step on zeros has decayed them.
            torch.testing.assert_close(start, weights_of(engine.module), rtol=0, atol=0)
            train(train(engine, range(2)), [2], spoil=True)
            assert (engine.skipped_steps, engine.global_steps, run_of(engine).step) == (1, 3, 2)
            train(engine, [2]).save_checkpoint(folder / "skipped")
            engine = engine_for(stage, **precision)
            engine.load_checkpoint(folder / "skipped")
            end, expected = masters_of(train(engine, range(3, 8))), alone()
            for name, first in weights_of(Net()).items():
                moved, wanted = end[name] - start[name], expected[name] - first
                assert (moved - wanted).norm() <= 0.05 * wanted.norm(), name


def other_algorithms_and_attached_optimizers_equal_one_process(folder):
    sgd = functools.partial(torch.optim.SGD, momentum=0.9)
    for stage, options, kind in [
        (2, {"sgd": {"momentum": 0.9}}, sgd),
        (3, {"rmsprop": {"eps": 1e-3}}, functools.partial(torch.optim.RMSprop, eps=1e-3)),
    ]:
        with case(options):
            engine = train(engine_for(stage, PLAN.replace(optimizer=options)), range(8))
            assert_equal(engine.module, alone(kind=kind))
    from pytorch_optimizer import AdaBelief

    for stage, kind in [(1, torch.optim.Adagrad), (3, torch.optim.NAdam), (2, AdaBelief)]:
        with case(kind):
            kind, model = functools.partial(kind, eps=1e-3), Net()
            optimizer = lrplan.torch.attach(kind(model.parameters()), model, BARE, step=0)
            train(engine_for(stage, model=model, optimizer=optimizer), range(8))
            assert_equal(model, alone(kind=kind))


def a_model_from_zero_init_has_its_shapes(folder):
    plan = PLAN.replace(rules=[*PLAN.rules, {"kind": "matrix", "name": "matrices", "lr_mult": 1}])
    start = Net()
    with deepspeed.zero.Init(config_dict_or_path=config(3)):
        model = Net()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(start.state_dict())
    optimizer = lrplan.torch.optimizer(model, plan)
    assert str(optimizer.run) == str(lrplan.torch.optimizer(start, plan).run)
    with refused("DeepSpeed has sharded", "deepspeed.initialize"):
        optimizer.step()
    assert_equal(train(engine_for(3, model=model, optimizer=optimizer), range(8)).module, alone())


def offloading_keeps_the_plans_optimizer(folder):
    for stage in (2, 3):
        with case(stage):
            offload = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
            engine = engine_for(stage, zero=offload, zero_force_ds_cpu_optimizer=False)
            assert_equal(train(engine, range(8)).module, alone())


def monitoring_gives_the_figures_of_whole_tensors(folder):
    model = Net()
    optimizer, expected = lrplan.torch.optimizer(model, PLAN, monitor=2), []
    for step in range(7):
        loss_of(model, batch(step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(optimizer.run.stats(by="parameter"))
    before, after = alone(6), alone(7)
    for name, figures in expected[-1].items():
        by_hand = (after[name] - before[name]).square().mean().sqrt().item()
        assert figures["update_rms"] == close(by_hand, 1e-3)
    halves = [(0, HALF), (1, OWN_BF16_OPTIMIZER), (3, SCALED)]
    for stage, precision in [*((stage, {}) for stage in STAGES), *halves]:
        with case(stage, precision):
            model = Net()
            optimizer = lrplan.torch.optimizer(model, PLAN, monitor=2)
            engine = engine_for(stage, model=model, optimizer=optimizer, **precision)
            if precision:
                assert run_of(train(engine, [0], spoil=True)).stats() == {}
            for step, stats in enumerate(expected):
                found = run_of(train(engine, [step])).stats(by="parameter")
                assert found.keys() == stats.keys()
                for name, own in stats.items():
                    assert found[name] == close(own, 0.1 if precision else 1e-3), (
                        name,
                        found[name],
                        own,
                    )
            if not precision:
                assert_equal(model, after)


def deepspeeds_own_adam_can_be_attached(folder):
    model, offload = Net(), {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
    optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(model.parameters(), betas=(0.9, 0.9), eps=1e-3)
    lrplan.torch.attach(optimizer, model, BARE)
    train(engine_for(3, model=model, optimizer=optimizer, zero=offload), range(8))
    assert_equal(model, alone())


def a_function_may_build_the_optimizer(folder):
    model = Net()
    engine = engine_for(1, model=model, optimizer=lambda _: lrplan.torch.optimizer(model, PLAN))
    assert_equal(train(engine, range(8)).module, alone())


WHOLE = {
    "trust ratios": [{"optimizer": "lamb"}, {"optimizer": "lars"}, {"trust": True}],
    "Muon": [{"optimizer": "muon"}],
    "mixed optimizers": [{"rules": [{"match": "head", "optimizer": "sgd"}]}],
    "rate_in_momentum": [{"optimizer": {"sgd": {"momentum": 0.9, "rate_in_momentum": True}}}],
}


def what_needs_whole_tensors_works_at_stage_0_and_is_refused_above(folder):
    for name, plans in WHOLE.items():
        for plan in ({"lr": 0.01, **each} for each in plans):
            with case(plan):
                model = Net()
                optimizer = lrplan.torch.optimizer(model, plan)
                for step in range(3):
                    loss_of(model, batch(step)).backward()
                    nn.utils.clip_grad_norm_(model.parameters(), CLIP)
                    optimizer.step()
                    optimizer.zero_grad()
                assert_equal(train(engine_for(0, plan), range(3)).module, weights_of(model))
                for stage, precision in [(0, BRAIN), (1, {}), (2, {}), (3, {})]:
                    with refused(name, "DeepSpeed", "FSDP2"):
                        engine_for(stage, plan, **precision)
    import pytorch_optimizer

    for kind in (torch.optim.Adafactor, pytorch_optimizer.Lamb, pytorch_optimizer.NovoGrad):
        model = Net()
        optimizer = lrplan.torch.attach(kind(model.parameters()), model, {"lr": 0.01})
        with refused(kind.__name__, "whole tensors"):
            engine_for(2, model=model, optimizer=optimizer)


def regrouping_is_refused_and_changes_nothing(folder):
    split = PLAN.replace(rules=[*PLAN.rules, {"match": "blocks.1.fc", "lr_mult": 3}])
    for stage in (1, 2, 3):
        with case(stage):
            engine = train(engine_for(stage), range(3))
            with refused("regroup", "blocks.1.fc", "lr_mult: 1"):
                run_of(engine).change(split)
            with refused("regroup"):
                run_of(engine).scale(2, match="blocks.1.fc.bias")
            with refused("trust"):
                run_of(engine).change(PLAN.replace(trust=True))
            assert_equal(train(engine, range(3, 8)).module, alone())
            engine = engine_for(stage, split)
            for asked in ({}, {"load_optimizer_states": False}):
                with refused("regroup", "by position"):
                    engine.load_checkpoint(folder / f"stage-{stage}", **asked)
            assert_equal(engine.module, weights_of(Net()), 0)
    engine = engine_for(0, split)
    engine.load_checkpoint(folder / "stage-0")
    assert run_of(engine).lr("blocks.1.fc.bias") == close(3 * rate_of("blocks.1.fc.bias", 3))


def a_load_without_moments_goes_on_or_begins_as_asked(folder):
    for stage in STAGES:
        with case(stage):
            engine, path = engine_for(stage), folder / f"stage-{stage}"
            engine.load_checkpoint(path, load_module_only=True)
            engine.load_checkpoint(
                path, load_optimizer_states=False, load_lr_scheduler_states=False
            )
            assert run_of(engine).step == 0
            assert_equal(engine.module, alone(3))
            with one_warning("update 3", "fresh moments", category=UserWarning):
                engine.load_checkpoint(path, load_optimizer_states=False)
            assert max(train(engine, [3]).get_lr()) == close(rate_of("head.bias", 4))


def a_stock_checkpoint_is_taken_over_if_its_buffers_fit(folder):
    def stock(model):
        return torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0)

    def reference(groups):
        return torch.optim.AdamW([{**group, "weight_decay": 0} for group in groups])

    for stage in (2, 3):
        with case(stage):
            model = Net()
            engine = train(engine_for(stage, model=model, optimizer=stock(model)), range(3))
            engine.save_checkpoint(folder / "stock")
            with refused("regroup", "attach"):
                engine_for(stage).load_checkpoint(folder / "stock")
            model = Net()
            optimizer = lrplan.torch.attach(stock(model), model, {"lr": 0.02})
            engine = engine_for(stage, model=model, optimizer=optimizer)
            with one_warning():
                engine.load_checkpoint(folder / "stock")
            assert run_of(engine).step == 3
            expected = alone(6, lambda name, step: 0.01 if step < 3 else 0.02, reference)
            assert_equal(train(engine, range(3, 6)).module, expected, 1e-5)


def universal(source, target):
    from deepspeed.checkpoint import ds_to_universal

    if dist.get_rank() == 0:
        arguments = ["--input_folder", source / "global_step3", "--output_folder", target / "step"]
        arguments += ["--num_extract_workers", 1, "--num_merge_workers", 1]
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, sys, "argv", sys.argv)
            sys.argv = ["ds_to_universal", *map(str, arguments)]
            ds_to_universal.main(ds_to_universal.parse_arguments())
    dist.barrier()
    return target


def a_universal_checkpoint_carries_the_run_to_another_stage(folder):
    def tripled(part, since):
        return lambda name, step: (
            0.01 * (1 - step / 8) * (3 if step >= since and part in name else 1)
        )

    def reference(groups):
        return torch.optim.AdamW([{**g, "weight_decay": 0.1} for g in groups], 0, (0.9, 0.9), 1e-3)

    loads = {"checkpoint": {"load_universal": True}}
    # Below stage 3, DeepSpeed cannot load a group that is so small that a rank gets none of it.
    plan = PLAN.replace(layer_decay=None, rules=[{"match": "head", "lr_mult": 3}])
    train(engine_for(2, plan), range(3)).save_checkpoint(folder / "plain")
    path = universal(folder / "plain", folder / "universal")
    engine = engine_for(1, plan, **loads)
    engine.load_checkpoint(path)
    assert_equal(train(engine, range(3, 8)).module, alone(8, tripled("head", 0), reference))
    more = plan.replace(rules=[*plan.rules, {"match": "stem", "lr_mult": 3}])
    with refused("universal", "regroup"):
        engine_for(1, more, **loads).load_checkpoint(path)

    train(engine_for(3, plan.replace(rules=None)), range(3)).save_checkpoint(folder / "plain-3")
    engine = engine_for(3, plan, **loads)
    engine.load_checkpoint(universal(folder / "plain-3", folder / "universal-3"))
    assert_equal(train(engine, range(3, 8)).module, alone(8, tripled("head", 3), reference))
    late = plan.replace(rules=[{"match": "stem", "frozen_until": 2}])
    train(engine_for(3, late), range(3)).save_checkpoint(folder / "plain-3")
    with refused("universal", "one count"):
        engine_for(3, late, **loads).load_checkpoint(universal(folder / "plain-3", folder / "late"))


def other_writers_of_rates_are_refused(folder):
    for stage in (0, 2):
        with case(stage):
            for section, kind in [("optimizer", "AdamW"), ("scheduler", "WarmupLR")]:
                model, settings = Net(), {**config(stage), section: {"type": kind, "params": {}}}
                optimizer = lrplan.torch.optimizer(model, PLAN)
                with refused("config", f'"{section}"'):
                    deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
            with refused("scheduler"):
                deepspeed.initialize(
                    model=model,
                    optimizer=optimizer,
                    lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1),
                    config=config(stage),
                )
            engine = train(engine_for(stage), [0])
            engine.optimizer.param_groups[-1]["lr"] = 0.5
            with refused("0.5", "behind the plan's back"):
                train(engine, [1])
            assert_equal(engine.module, alone(1))


def ways_around_the_plan_are_refused(folder):
    offload = {"device": "cpu", "pin_memory": False}
    for name, zero in {
        "ratio": {"offload_optimizer": {**offload, "ratio": 0.5}},
        "super_offload": {"offload_optimizer": {**offload, "super_offload": True}},
    }.items():
        with refused(name, "past the plan"):
            engine_for(3, zero=zero)
    model = Net()
    optimizer = lrplan.torch.optimizer(model, PLAN)
    with one_warning("obeys none", category=UserWarning):
        engine = engine_for(0, model=model, optimizer=torch.optim.AdamW(model.parameters()))
    lrplan.torch.attach(engine.optimizer, model, {"lr": 0.01})
    with refused("was not set up with the plan"):
        train(engine, [0])
    optimizer = lrplan.torch.optimizer(model := Net(), PLAN)
    engine_for(1, model=model, optimizer=optimizer)
    with refused("Call find before deepspeed.initialize"):
        lrplan.torch.find(model, optimizer, lambda x: loss_of(model, x), [batch(0)])

    model = Net()
    optimizer = lrplan.torch.optimizer(model, PLAN)
    with refused("has replaced", "zero_force_ds_cpu_optimizer"):
        engine_for(2, model=model, optimizer=torch.optim.AdamW(optimizer.param_groups))
    engine = engine_for(2, model=model, optimizer=optimizer)
    for call in (optimizer.step, optimizer.state_dict, lambda: optimizer.add_param_group({})):
        with refused("DeepSpeed has taken", "save_checkpoint"):
            call()
    with refused("load_checkpoint"):
        engine.optimizer.load_state_dict([engine.optimizer.state_dict()] * 2)
    with refused("another DeepSpeed engine"):
        engine_for(2, model=model, optimizer=optimizer)

    model = Net()
    optimizer = lrplan.torch.optimizer(model, PLAN)
    loss_of(model, batch(0)).backward()
    optimizer.step()
    with refused("has moments", "load_checkpoint"):
        engine_for(2, model=model, optimizer=optimizer)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(3, 4)
        self.moe = deepspeed.moe.layer.MoE(
            4, nn.Linear(4, 4), 2, ep_size=2, min_capacity=0, use_rts=False
        )

    def forward(self, x):
        return self.moe(self.stem(x)[None])[0]


def experts_train_as_under_a_stock_optimizer(folder):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split

    stock = Experts()
    groups = [
        {"params": list(stock.stem.parameters()), "name": "stem", "lr": 0.001},
        {"params": list(stock.moe.parameters()), "name": "moe"},
    ]
    optimizer = torch.optim.AdamW(split(groups), 0.01, weight_decay=0)
    train(engine_for(2, model=stock, optimizer=optimizer), range(4))
    plan = {"lr": 0.01, "rules": [{"match": "stem", "lr_mult": 0.1}]}
    train(engine_for(2, plan, Experts()), range(2)).save_checkpoint(folder / "experts")
    engine = engine_for(2, plan, Experts())
    engine.load_checkpoint(folder / "experts")
    assert_equal(train(engine, range(2, 4)).module, weights_of(stock))


def a_pipeline_equals_one_process_and_needs_the_whole_model(folder):
    def layers():
        model = Net()
        return nn.Sequential(model.stem, *model.blocks, model.head)

    def loss(output, _):
        return (output - 1).square().mean()

    def pipeline(stage, **whole):
        model = deepspeed.pipe.PipelineModule(
            list(layers()), num_stages=2, loss_fn=loss, partition_method="uniform"
        )
        optimizer = lrplan.torch.optimizer(model, plan, **whole)
        return engine_for(stage, model=model, optimizer=optimizer, gradient_clipping=0)

    def trained(engine, steps):
        for step in steps:
            engine.train_batch(iter([(x, x) for x in batch(step)[:4].chunk(2)]))
        return engine

    deepspeed.init_distributed()
    plan = {"lr": 0.01, "total": 4, "schedule": "linear", "rules": [{"role": "input", "lr": 0.1}]}
    optimizer = lrplan.torch.optimizer(model := layers(), plan)
    for step in range(4):
        loss_of(model, batch(step)[:4]).backward()
        optimizer.step()
        optimizer.zero_grad()
    for stage in (0, 1):
        with case(stage):
            with refused("whole=", "pipeline"):
                pipeline(stage)
            trained(pipeline(stage, whole=layers()), range(2)).save_checkpoint(folder / "stages")
            engine = pipeline(stage, whole=layers())
            engine.load_checkpoint(folder / "stages")
            ours = dict(trained(engine, range(2, 4)).module.named_parameters())
            assert_equal(engine.module, {name: weights_of(model)[name] for name in ours})
    uneven = deepspeed.pipe.PipelineModule(
        [nn.Linear(3, 3, bias=False), Net()], num_stages=2, loss_fn=loss, partition_method="uniform"
    )
    plan = {"lr": 0.01, "rules": [{"kind": "bias", "lr_mult": 2, "optional": True}]}
    with refused("as many groups in every stage"):
        engine_for(1, plan, uneven, gradient_clipping=0)
    deepspeed.utils.groups.mpu = None  # or every later engine would take itself for a stage
