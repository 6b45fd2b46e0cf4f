import dataclasses
import functools

import peft
import pytest
import torch
import transformers as hf
from helpers import close, one_warning, refused
from torch import nn
from torch_helpers import Net, assert_same_weights, batch

import lrplan.tools
import lrplan.torch
import lrplan.transformers
from lrplan import Plan
from lrplan.torch._optimizer import binding_of

DATA = [{"x": x, "labels": 0} for step in range(2) for x in batch(step)]
LINEAR = Plan(
    lr=0.1, schedule="linear", rules=[{"name": "body", "exclude": "head", "lr_mult": 0.1}]
)


class Model(Net):
    """The gradient of the head's bias is always 1."""

    def forward(self, x, labels):
        return {"loss": super().forward(x).mean(0).sum()}


class Subclass(hf.Trainer):
    pass


@pytest.fixture
def build(tmp_path):
    def build(plan, *, data=DATA, trainer=None, kind=Subclass, keep=False, **arguments):
        defaults = {
            "per_device_train_batch_size": 4,
            "num_train_epochs": 2,
            "save_steps": 4,
            "logging_steps": 1,
        }
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "max_grad_norm": 0}
        args = hf.TrainingArguments(tmp_path, **defaults | quiet | arguments)
        built = kind(args=args, train_dataset=data, **trainer or {"model": Model()})
        if plan is not None:
            lrplan.transformers.attach(built, plan, keep_optimizer=keep)
        return built

    return build


def logged(trainer, key="learning_rate"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def moved(trainer):
    return (Model().head.bias - trainer.model.head.bias)[0].item()


@pytest.mark.parametrize(
    "source", [lambda: {"model": Model()}, lambda: {"model_init": lambda: Model()}]
)
def test_logs_carry_the_rates_that_moved_the_weights(build, source):
    plan = LINEAR.replace(
        optimizer="sgd", schedule=[{"warmup": "1 epoch"}, {"linear": "16 samples"}]
    )
    trainer = build(
        plan, trainer=source(), per_device_train_batch_size=2, gradient_accumulation_steps=2
    )
    trainer.train()
    rates = [0.025, 0.05, 0.075, 0.1, 0.1, 0.075, 0.05, 0.025]
    assert logged(trainer) == close(rates)
    assert logged(trainer, "learning_rate/body") == close([rate / 10 for rate in rates])
    assert moved(trainer) == close(sum(rates), rel=1e-5)
    trainer.train()
    assert logged(trainer) == close(rates)


def test_resuming_is_exact_and_obeys_a_new_rate_length_and_rules(build, tmp_path):
    (whole := build(LINEAR)).train()
    (resumed := build(LINEAR, save_strategy="no")).train(str(tmp_path / "checkpoint-4"))
    assert_same_weights(whole.model, resumed.model)
    changed = build(Plan(lr=1, schedule="linear", layer_decay=0.5), num_train_epochs=4)
    with one_warning("lr: 0.1 -> 1", "total: 8 -> 16"):
        changed.train(str(tmp_path / "checkpoint-4"))
    assert logged(changed)[3:6] == close([0.0625, 0.75, 0.6875])


@pytest.mark.parametrize(
    ("optim", "name", "overridden"),
    # Below torch 2.8 adamw_torch is the default, and so is not named.
    [("adamw_torch", "adamw", "learning_rate=0.1"), ("sgd", "sgd", "optim=sgd")],
)
def test_a_stock_trainers_checkpoint_is_taken_over(build, tmp_path, optim, name, overridden):
    (stock := build(None, optim=optim, learning_rate=0.1)).train()
    with one_warning(overridden, category=UserWarning):
        ours = build(
            Plan(optimizer=name, lr=0.1, schedule="linear", layer_decay=1),
            optim=optim,
            learning_rate=0.1,
            save_strategy="no",
        )
    with one_warning("takes over", "update 4"):
        ours.train(str(tmp_path / "checkpoint-4"))
    assert_same_weights(stock.model, ours.model, 1e-6)


def test_a_layer_that_is_frozen_as_a_stock_checkpoint_is_taken_over_thaws(build, tmp_path):
    build(None, optim="sgd", learning_rate=0.1).train()
    ours = build(Plan(optimizer="sgd", lr=1, rules=[{"match": "head", "frozen_until": 6}]))
    with one_warning("takes over"):
        ours.train(str(tmp_path / "checkpoint-4"))
    assert moved(ours) == close(0.325 + 2, rel=1e-5)


def test_a_count_that_disagrees_is_put_right_or_refused(build, tmp_path):
    build(LINEAR).train()
    (tmp_path / "checkpoint-8/optimizer.pt").replace(tmp_path / "checkpoint-4/optimizer.pt")
    with refused("8 updates", "step 4"):
        build(LINEAR).train(str(tmp_path / "checkpoint-4"))
    (tmp_path / "checkpoint-4/optimizer.pt").unlink()
    with one_warning("from update 4", category=UserWarning):
        (trainer := build(LINEAR)).train(str(tmp_path / "checkpoint-4"))
    assert logged(trainer)[4] == close(0.05)


def test_overridden_arguments_are_named_once(build):
    with one_warning("learning_rate=0.5", "warmup_steps=2", category=UserWarning):
        build(LINEAR, learning_rate=0.5, warmup_steps=2).train()


def test_the_optimizer_can_be_created_before_training(build):
    trainer = build(LINEAR.replace(optimizer="sgd"))
    run = lrplan.torch.run_of(trainer.create_optimizer())
    assert (run.total, run.lr("head", 4)) == (8, close(0.05))
    trainer.train()
    assert moved(trainer) == close(0.45, rel=1e-5)


def test_a_subclass_that_builds_its_own_optimizer_and_scheduler_is_overridden(build, monkeypatch):
    def its_own(self, num_training_steps):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1)
        self.lr_scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)

    monkeypatch.setattr(Subclass, "create_optimizer_and_scheduler", its_own)
    with one_warning("Subclass.create_optimizer_and_scheduler", category=UserWarning):
        trainer = build(LINEAR.replace(optimizer="sgd"))
    trainer.train()
    assert moved(trainer) == close(0.45, rel=1e-5)


def test_evaluations_feed_the_plateau(build):
    plan = Plan(lr=1e-9, plateau={"patience": 0, "factor": 0.5})
    trainer = build(
        plan, trainer={"model": Model(), "eval_dataset": DATA}, eval_strategy="steps", eval_steps=3
    )
    trainer.train()
    assert logged(trainer) == [1e-9] * 6 + [5e-10] * 2


def test_the_users_own_optimizer_is_attached_and_a_scheduler_refused(build):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    (trainer := build(LINEAR, trainer={"model": model, "optimizers": (optimizer, None)})).train()
    assert moved(trainer) == close(0.45, rel=1e-5)
    optimizer = torch.optim.SGD(model.parameters())
    with refused("scheduler"):
        build(
            LINEAR,
            trainer={
                "model": model,
                "optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)),
            },
        )


def test_peft_trains_and_resumes(build, tmp_path):
    def lora():
        torch.manual_seed(0)
        config = hf.BertConfig(
            vocab_size=9, hidden_size=4, num_hidden_layers=2, num_attention_heads=1
        )
        model = peft.get_peft_model(
            hf.BertForSequenceClassification(config), peft.LoraConfig(task_type="SEQ_CLS", r=1)
        )
        plan = Plan(lr=0.01, layer_decay=0.5, rules=[{"match": "lora_B", "lr_mult": 16}])
        data = [{"input_ids": [i % 9, 2], "labels": i % 2} for i in range(16)]
        return build(plan, data=data, trainer={"model": model})

    (whole := lora()).train()
    (resumed := lora()).train(str(tmp_path / "checkpoint-4"))
    assert_same_weights(whole.model, resumed.model)
    assert lrplan.torch.run_of(resumed.optimizer).lr("layer.0.**.lora_B") == 0.04


def on(event, action):
    """A callback that calls `action` with the trainer's step."""

    def hook(self, args, state, control, **_):
        action(state.global_step)

    return type("Callback", (hf.TrainerCallback,), {event: hook})()


def with_own(kind=torch.optim.SGD, **options):
    return {"model": (model := Model()), "optimizers": (kind(model.parameters(), **options), None)}


def two_rates(model):
    body = [p for name, p in model.named_parameters() if "head" not in name]
    return [{"params": body, "lr": 0.003}, {"params": list(model.head.parameters())}]


class BuildsItsOwn(hf.Trainer):
    def create_optimizer(self, model=None):
        if self.optimizer is None:
            self.optimizer = torch.optim.NAdam(two_rates(self.model), 0.02)
        return self.optimizer


def given_groups():
    options = {"params": two_rates(model := Model()), "lr": 0.02, "momentum": 0.9}
    return {"model": model, "optimizer_cls_and_kwargs": (torch.optim.SGD, options)}


KEPT = {
    "default": lambda: {"weight_decay": 0.1, "adam_beta2": 0.9},
    "sgd": lambda: {"optim": "sgd"},
    "adafactor": lambda: {"optim": "adafactor", "weight_decay": 0.1},
    "adagrad": lambda: {"optim": "adagrad"},
    "subclass": lambda: {"kind": BuildsItsOwn},
    "class and keywords": lambda: {"trainer": given_groups()},
    "model_init": lambda: {"trainer": {"model_init": lambda: Model()}},
    "own": lambda: {"trainer": with_own(torch.optim.RAdam, lr=0.02)},
}


@pytest.mark.parametrize("options", KEPT.values(), ids=KEPT)
def test_a_kept_optimizer_trains_resumes_and_trains_again_as_without_a_plan(
    build, tmp_path, options
):
    def ours(**more):
        return build({"schedule": "linear"}, keep=True, learning_rate=0.01, **options() | more)

    (stock := build(None, learning_rate=0.01, **options())).train()
    with one_warning("takes over", "update 4"):
        (taken_over := ours(save_strategy="no")).train(str(tmp_path / "checkpoint-4"))
    (whole := ours()).train()
    (resumed := ours(save_strategy="no")).train(str(tmp_path / "checkpoint-4"))
    for trainer in (taken_over, whole, resumed):
        assert_same_weights(stock.model, trainer.model, 1e-6)
    stock.train()
    whole.train()
    assert_same_weights(stock.model, whole.model, 1e-6)


def test_a_kept_optimizer_follows_new_arguments_and_layers_that_a_plan_froze(build):
    frozen = {"rules": [{"match": "head", "frozen": True}]}
    (trainer := build(frozen, keep=True, optim="sgd", learning_rate=0.1)).train()
    assert moved(trainer) == 0
    lrplan.transformers.attach(trainer, {}, keep_optimizer=True)
    trainer.args.learning_rate = 0.01
    trainer.train()
    assert moved(trainer) == close(0.08, rel=1e-5)


def test_the_optimizer_of_a_run_without_a_plan_is_kept_at_its_peak(build):
    (trainer := build(None, optim="sgd", learning_rate=0.1)).train()
    lrplan.transformers.attach(trainer, {}, keep_optimizer=True)
    trainer.train()
    assert moved(trainer) == close(0.45 + 0.8, rel=1e-5)


def test_what_cannot_be_kept_is_refused(build):
    with refused("lr"):
        build({"schedule": "linear"})
    with refused("optim=galore_adamw_layerwise", "backward pass"):
        build({}, keep=True, optim="galore_adamw_layerwise").train()


class WithLoss(hf.Trainer):
    """Trains a layer that its loss holds beside the model, and a tensor that nothing holds."""

    def __init__(self, **options):
        super().__init__(**options)
        self.loss = nn.ModuleDict({"model": self.model, "norm": nn.LayerNorm(1)})
        loose = nn.Parameter(torch.zeros(()))
        self.added = lambda: (self.loss.norm.bias, loose)

    def get_optimizer_cls_and_kwargs(self, args, model=None):
        kind, options = super().get_optimizer_cls_and_kwargs(args, model)
        return kind, options | {"params": [*self.loss.parameters(), self.added()[1]]}

    def compute_loss(self, model, inputs, **_):
        return model(**inputs)["loss"] + sum(tensor.sum() for tensor in self.added())

    def training_step(self, *arguments):
        self.optimizer.zero_grad()
        return super().training_step(*arguments)


@pytest.mark.parametrize("keep", [False, True])
def test_parameters_that_a_subclass_adds_train_and_resume_by_name(build, tmp_path, keep):
    rules = [{"match": "loss", "kind": "norm", "lr_mult": 2}, {"match": "added.0", "lr_mult": 3}]
    plan = Plan(lr=0.01, weight_decay=0, rules=rules)
    (whole := build(plan, kind=WithLoss, keep=keep)).train()
    assert [tensor.item() for tensor in whole.added()] == close([-0.16, -0.24], rel=1e-5)
    assert lrplan.torch.run_of(whole.optimizer).lr("stem") == 0.01
    (resumed := build(plan, kind=WithLoss, keep=keep)).train(str(tmp_path / "checkpoint-4"))
    assert [resumed.optimizer.state[tensor]["step"] for tensor in resumed.added()] == [8, 8]


def test_what_a_subclass_does_to_the_optimizer_is_not_dropped_in_silence(build):
    class HeadOnly(hf.Trainer):
        def get_optimizer_cls_and_kwargs(self, args, model=None):
            return torch.optim.SGD, {"params": list(model.head.parameters())}

    with one_warning("is SGD", "leaves out", "stem.weight", "keep_optimizer", category=UserWarning):
        build(LINEAR, kind=HeadOnly).train()


def test_only_arguments_that_were_set_and_are_overridden_are_named(build, tmp_path):
    @dataclasses.dataclass
    class Config(hf.TrainingArguments):
        learning_rate: float = 0.5
        weight_decay: float = 0.1

    def attach(plan, keep=False, **arguments):
        trainer = hf.Trainer(Model(), Config(tmp_path, use_cpu=True, report_to=[], **arguments))
        lrplan.transformers.attach(trainer, plan, keep_optimizer=keep)

    attach(LINEAR)
    attach({}, True, learning_rate=0.2, weight_decay=0.2, optim="sgd")
    with one_warning("arguments: weight_decay=0", category=UserWarning):
        attach({"weight_decay": 0.3}, True, learning_rate=0.2, weight_decay=0)


def test_what_is_set_after_attaching_is_used_or_named(build):
    trainer = build(LINEAR.replace(optimizer="sgd"))
    trainer.args.warmup_steps = 3
    with one_warning("warmup_steps=3", category=UserWarning):
        trainer.train()
    trainer = build(LINEAR)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    trainer.callback_handler.callbacks.pop()
    trainer.train()
    assert moved(trainer) == close(0.45, rel=1e-5)
    trainer = build(LINEAR.replace(optimizer="sgd"))
    lrplan.torch.run_of(trainer.create_optimizer()).scale(0.5)
    trainer.lr_scheduler = hf.get_constant_schedule_with_warmup(trainer.optimizer, 5)
    with one_warning("overrides the scheduler", category=UserWarning):
        trainer.train()
    assert moved(trainer) == close(0.225, rel=1e-5)


def test_a_search_sets_the_rate_or_is_refused(build):
    def tried(trainer):
        trainer.hp_search_backend = hf.trainer_utils.HPSearchBackend.OPTUNA
        trainer.hp_space = lambda trial: trial.params
        trainer._hp_search_setup(type("Trial", (), {"params": {"learning_rate": 0.02}}))
        trainer.create_optimizer()

    with refused("learning_rate=0.02", "keep_optimizer"):
        tried(build(LINEAR))
    tried(build(LINEAR.replace(lr=0.02)))
    tried(trainer := build({}, keep=True, optim="sgd"))
    trainer.hp_search_backend = None
    trainer.train()
    assert moved(trainer) == close(0.16, rel=1e-5)


@pytest.mark.parametrize("source", ["plan", "kept", "own"])
def test_a_retry_with_a_smaller_batch_gets_its_own_length(build, source):
    def overflow(module, arguments, keywords):
        if len(keywords["x"]) > 4:
            raise RuntimeError("CUDA out of memory.")

    options = {"kept": {"keep": True, "optim": "sgd"}, "own": {"trainer": with_own()}}
    sizes = {"auto_find_batch_size": True, "per_device_train_batch_size": 6}
    trainer = build(LINEAR.replace(optimizer="sgd"), **sizes, **options.get(source, {}))
    trainer.model.register_forward_pre_hook(overflow, with_kwargs=True)
    trainer.train()
    assert moved(trainer) == close(0.45, rel=1e-5)


def test_an_own_optimizer_obeys_the_plan_that_was_attached_last(build, tmp_path):
    model = Model()
    planned = lrplan.torch.optimizer(model, {"lr": 9, "optimizer": "sgd"})
    plan = Plan(lr=0.1, optimizer="sgd")
    (trainer := build(plan, trainer={"model": model, "optimizers": (planned, None)})).train()
    assert moved(trainer) == close(0.8, rel=1e-5)
    lrplan.transformers.attach(trainer, plan.replace(lr=0.01))
    with one_warning("lr: 0.1 -> 0.01"):
        trainer.train(str(tmp_path / "checkpoint-4"))
    assert moved(trainer) == close(0.44, rel=1e-5)
    lrplan.transformers.attach(trainer, {"lr": 0.1})
    with refused("given sgd", "adamw"):
        trainer.train()


def test_a_callback_may_attach_another_plan(build):
    trainer = build(plan := Plan(lr=0.1, optimizer="sgd"))
    attach = functools.partial(lrplan.transformers.attach, trainer, plan.replace(lr=0.01))
    trainer.add_callback(on("on_step_end", lambda step: step == 3 and attach()))
    trainer.train()
    assert moved(trainer) == close(0.35, rel=1e-5)


def test_a_callback_that_attaches_another_file_has_that_one_watched(build, tmp_path):
    first, second = (tmp_path / name for name in ("first.yaml", "second.yaml"))
    for path in (first, second):
        path.write_text("lr: 0.1")
    attach = functools.partial(lrplan.transformers.attach, trainer := build(None), watch=True)
    attach(first)
    trainer.add_callback(on("on_step_end", lambda step: step == 3 and attach(second)))
    trainer.train()
    assert binding_of(trainer.optimizer).edits.watcher.path == second


def test_an_own_optimizer_does_not_carry_moments_from_muon_to_adamw(build):
    model, plan = Model(), Plan(lr=0.1, optimizer="muon")
    optimizers = lrplan.torch.optimizer(model, plan), None
    (trainer := build(plan, trainer={"model": model, "optimizers": optimizers})).train()
    rule = {"match": "blocks.0", "optimizer": "adamw"}
    lrplan.transformers.attach(trainer, plan.replace(rules=[rule]))
    with refused("given muon", "blocks.0", "names adamw"):
        trainer.train()


def test_diff_finds_no_change_in_the_plan_of_a_kept_optimizer(build):
    (trainer := build({"schedule": "linear"}, keep=True)).train()
    assert not lrplan.tools.diff(lrplan.torch.run_of(trainer.optimizer), {"schedule": "linear"})


def test_an_optimizer_that_a_callback_builds_anew_goes_on_with_the_run(build):
    def unfreeze(step):
        if step == 4:
            trainer.model.head.requires_grad_(True)
            trainer.optimizer = None
            trainer.create_optimizer()

    trainer = build(LINEAR.replace(optimizer="sgd"))
    trainer.model.head.requires_grad_(False)
    trainer.add_callback(on("on_epoch_begin", unfreeze))
    with one_warning("head"):
        trainer.train()
    assert moved(trainer) == close(0.125, rel=1e-5)


def test_an_optimizer_that_a_callback_puts_in_is_refused_before_it_steps(build):
    def swap(step):
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 1)

    (trainer := build(LINEAR)).add_callback(on("on_epoch_begin", swap))
    with refused("SGD obeys no plan"):
        trainer.train()
    assert moved(trainer) == 0


def test_steps_that_were_no_update_do_not_stop_a_resume(build, tmp_path):
    trainer = build(LINEAR.replace(optimizer="sgd"))
    skip = on("on_pre_optimizer_step", lambda step: step == 1 and trainer.model.zero_grad())
    trainer.add_callback(skip)
    trainer.train()
    (resumed := build(LINEAR.replace(optimizer="sgd"))).train(str(tmp_path / "checkpoint-4"))
    assert_same_weights(trainer.model, resumed.model)
    # The first release did not record them. Then only a scaler explains them.
    torch.save({}, tmp_path / "checkpoint-4/scheduler.pt")
    with refused("3 updates", "step 4"):
        build(LINEAR.replace(optimizer="sgd")).train(str(tmp_path / "checkpoint-4"))
    resumed = build(LINEAR.replace(optimizer="sgd"))
    resumed.accelerator.scaler = torch.amp.GradScaler("cpu", 1.0)
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert_same_weights(trainer.model, resumed.model)


def evaluated(build, plateau, eval_dataset=DATA, **arguments):
    plan = Plan(lr=1e-9, plateau={"patience": 0, "factor": 0.5, **plateau})
    given = {"model": Model(), "eval_dataset": eval_dataset}
    return build(plan, trainer=given, **{"eval_strategy": "steps", "eval_steps": 2} | arguments)


def applied(trainer):
    """A callback's evaluation takes the place of that step's log."""
    return [lrplan.torch.run_of(trainer.optimizer).lr("head", step) for step in range(8)]


CUTS = [1e-9] * 4 + [5e-10] * 2 + [2.5e-10] * 2


def test_the_plateau_and_the_trainer_agree_on_what_is_better(build):
    with refused("mode is min", "higher eval_loss"):
        evaluated(build, {}, greater_is_better=True).train()
    evaluated(build, {"mode": "max"}, greater_is_better=True).train()
    with one_warning("the plan's mode is followed", category=UserWarning):
        (trainer := evaluated(build, {"mode": "min"}, greater_is_better=True)).train()
    assert applied(trainer) == CUTS


def test_other_evaluations_do_not_feed_the_plateau(build, tmp_path):
    def evaluate_more(step):
        if step % 2:
            trainer.evaluate(DATA[:4])
            trainer.evaluate(metric_key_prefix="train")

    (trainer := evaluated(build, {})).add_callback(on("on_step_end", evaluate_more))
    trainer.train()
    assert applied(trainer) == CUTS
    (resumed := evaluated(build, {}, eval_on_start=True)).train(str(tmp_path / "checkpoint-4"))
    assert applied(resumed) == CUTS


def test_the_plateau_takes_one_of_several_datasets(build):
    several = {"a": DATA, "b": DATA[:4]}
    (trainer := evaluated(build, {}, several, metric_for_best_model="b_loss")).train()
    assert applied(trainer) == CUTS
    with refused("eval_a_loss", "eval_b_loss"):
        evaluated(build, {}, several).train()


def test_a_plateau_is_fed_by_a_callbacks_evaluations_or_warns(build):
    trainer = evaluated(build, {}, eval_strategy="no")
    trainer.add_callback(on("on_step_end", lambda step: step % 2 or trainer.evaluate()))
    trainer.train()
    assert applied(trainer) == CUTS
    with one_warning("nothing has fed", category=UserWarning):
        evaluated(build, {}, eval_strategy="no").train()
    # To the trainer, any evaluation in a step takes the place of its own.
    trainer = evaluated(build, {})
    trainer.add_callback(on("on_step_end", lambda _: trainer.evaluate(metric_key_prefix="train")))
    with one_warning("nothing has fed", category=UserWarning):
        trainer.train()
