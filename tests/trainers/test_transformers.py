import peft
import pytest
import torch
import transformers as hf
from helpers import close, one_warning, refused
from torch_helpers import Net, assert_same_weights, batch

import lrplan.torch
import lrplan.transformers
from lrplan import Plan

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
    def build(plan, *, data=DATA, trainer=None, **arguments):
        defaults = {
            "per_device_train_batch_size": 4,
            "num_train_epochs": 2,
            "save_steps": 4,
            "logging_steps": 1,
        }
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "max_grad_norm": 0}
        args = hf.TrainingArguments(tmp_path, **defaults | quiet | arguments)
        built = Subclass(args=args, train_dataset=data, **trainer or {"model": Model()})
        if plan:
            lrplan.transformers.attach(built, plan)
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
