"""Optimizer steps in PyTorch, beside timm's and pytorch-optimizer's."""

import os
import warnings

import pytorch_optimizer
import timm
import timm.optim
import timm.scheduler
import torch
import transformers
from timing import in_turns, report

import lrplan.torch

DEVICE = os.environ.get("TORCH_TEST_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
SCHEDULE = [{"warmup": 10}, {"cosine": 10**6}]


def wait():
    torch.get_device_module(DEVICE).synchronize()


def with_gradients(name):
    torch.manual_seed(0)
    model = timm.create_model(name).to(DEVICE)
    for param in model.parameters():
        param.data.normal_(std=0.02)
        param.grad = torch.randn_like(param) * 1e-3
    return model


def extra_megabytes(optimizer):
    """The most that two steps hold at once, beyond the moments that they create."""
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        optimizer.step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    states = optimizer.state.values()
    return (peak - sum(v.nbytes for s in states for v in s.values() if torch.is_tensor(v))) / 1e6


def compare(title, architecture, builders):
    optimizers = {name: build(with_gradients(architecture)) for name, build in builders.items()}
    memory = {name: f"{extra_megabytes(each):5.1f} MB extra" for name, each in optimizers.items()}

    def timed(optimizer):
        params = [param for group in optimizer.param_groups for param in group["params"]]
        grads = [param.grad.clone() for param in params]

        def step():
            optimizer.step()
            wait()

        def reset():
            # Some peers scale the gradients in place, which would drive them to denormal numbers.
            torch._foreach_copy_([param.grad for param in params], grads)
            wait()

        return step, reset

    steps, resets = zip(*map(timed, optimizers.values()), strict=True)
    largest = max(param.nbytes for param in with_gradients(architecture).parameters()) / 1e6
    seconds = in_turns(dict(zip(optimizers, steps, strict=True)), 25, between=resets)
    report(f"{title} (its largest tensor has {largest:.1f} MB)", seconds, memory)


def planned(**keys):
    return lambda model: lrplan.torch.optimizer(model, {"lr": 1e-3, "schedule": SCHEDULE, **keys})


def stock(kind, **options):
    return lambda model: kind(model.parameters(), lr=1e-3, **options)


def lars():
    options = {"momentum": 0.9, "weight_decay": 1e-4}
    contenders = {
        "lrplan": planned(optimizer="lars", weight_decay=1e-4),
        "timm": stock(timm.optim.Lars, **options),
        "pytorch-optimizer": stock(pytorch_optimizer.LARS, **options),
        "fused SGD, no ratios": stock(torch.optim.SGD, fused=True, **options),
    }
    compare("LARS step, ResNet-50", "resnet50", contenders)


def lamb():
    contenders = {
        "lrplan": planned(optimizer="lamb", weight_decay=0.01),
        "timm": stock(timm.optim.Lamb, weight_decay=0.01, max_grad_norm=None),
        "pytorch-optimizer": stock(pytorch_optimizer.Lamb, weight_decay=0.01),
        "fused AdamW, no ratios": stock(torch.optim.AdamW, fused=True),
    }
    compare("LAMB step, ViT-S", "vit_small_patch16_224", contenders)


def layer_decay():
    def timms(**options):
        return lambda model: timm.optim.create_optimizer_v2(
            model, "adamw", 1e-3, 0.05, layer_decay=0.75, **options
        )

    rules = [{"kind": ["bias", "norm"], "wd_mult": 0}]
    contenders = {
        "lrplan": planned(weight_decay=0.05, layer_decay=0.75, rules=rules),
        "one fused group": stock(torch.optim.AdamW, fused=True),
        "timm's groups": timms(),
        "timm's groups, fused": timms(fused=True),
    }
    compare("AdamW step with layer decay, ViT-S", "vit_small_patch16_224", contenders)


def small_groups():
    def weights():
        params = {f"layers.{index}.w": torch.nn.Parameter(torch.ones(1)) for index in range(200)}
        for param in params.values():
            param.grad = torch.ones(1)
        return params

    plan = {"optimizer": "sgd", "lr": 1e-3, "schedule": SCHEDULE, "layer_decay": 0.99}
    ours = lrplan.torch.optimizer(weights(), plan)
    theirs = torch.optim.SGD([{"params": [w]} for w in weights().values()], 1e-3, fused=True)
    timms = timm.scheduler.CosineLRScheduler(theirs, 10**6, warmup_t=10, t_in_epochs=False)

    def stock_step():
        theirs.step()
        timms.step_update(500)

    contenders = {"lrplan": ours.step, "fused SGD and timm's scheduler": stock_step}
    title = f"A whole SGD step over {len(ours.param_groups)} one-element groups"
    report(title, in_turns(contenders, 25, 20))


class Idle(torch.optim.Optimizer):
    """Its step does nothing, so what is timed is the work around the step."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-3, "weight_decay": 0.0})

    def step(self):
        pass

    step.hooked = True  # without torch's hook wrapper, which every contender would pay alike


def own_work(plan_file):
    params = {f"layers.{index}.w": torch.nn.Parameter(torch.ones(1)) for index in range(200)}
    for param in params.values():
        param.grad = torch.ones(1)

    def grouped():
        return Idle([{"params": [param]} for param in params.values()])

    lrplan.Plan(lr=1e-3, schedule=SCHEDULE, layer_decay=0.99).save(plan_file)
    with warnings.catch_warnings(action="ignore"):  # that its step moves nothing
        ours, watching = (
            lrplan.torch.attach(grouped(), params, plan_file, watch=w) for w in (False, True)
        )
    timms = timm.scheduler.CosineLRScheduler(grouped(), 10**6, warmup_t=10, t_in_epochs=False)
    theirs = transformers.get_cosine_schedule_with_warmup(idle := grouped(), 10, 10**6)
    idle.step()
    groups = grouped().param_groups

    def bare_loop():
        for group in groups:
            group["lr"] = group["weight_decay"] * 0.5

    contenders = {
        "lrplan": ours.step,
        "lrplan, watching its file": watching.step,
        "timm's step_update": lambda: timms.step_update(500),
        "transformers": theirs.step,
        "a bare loop": bare_loop,
    }
    report(
        f"Work per update beside the step, {len(ours.param_groups)} groups",
        in_turns(contenders, 25, 200),
    )
