"""TRL's and sentence-transformers' trainers under a plan, against their own runs without one."""

import functools
import gc
import importlib
import os

os.environ["HF_HUB_OFFLINE"] = "1"  # all is built here, and TRL would send telemetry

import datasets
import pytest
import sentence_transformers as st
import tokenizers
import torch
import transformers as hf
from helpers import one_warning
from sentence_transformers import cross_encoder, sentence_transformer, sparse_encoder

import lrplan.torch
import lrplan.transformers

pytestmark = pytest.mark.filterwarnings(
    "ignore::trl.import_utils.TRLExperimentalWarning", "ignore:Sparse (CSR tensor|invariant)"
)

WORDS = ["<pad>", "<unk>", "<eos>", "<mask>", *"abcdefgh"]
TEXTS = [" ".join(WORDS[4 + (row * at + row) % 8] for at in range(4)) for row in range(1, 9)]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
}
ARGUMENTS = {
    "max_steps": 4,
    "save_steps": 2,
    "per_device_train_batch_size": 4,
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
}
RATE, DECAY = 0.01, 0.1
NO_DECAY = {"kind": ["bias", "norm"], "weight_decay": 0}


def tokenizer():
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {f"{kind}_token": f"<{kind}>" for kind in ("pad", "unk", "eos", "mask")}
    template = "{% for each in messages %}{{ each['content'] }} {% endfor %}"
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=64, chat_template=template, **special
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    llama = functools.partial(hf.LlamaConfig, eos_token_id=2, bos_token_id=None, **SIZES)
    torch.manual_seed(0)
    for name, model in {
        "policy": hf.LlamaForCausalLM(llama()),
        "teacher": hf.LlamaForCausalLM(llama(initializer_range=0.5)),
        "reward": hf.LlamaForSequenceClassification(llama(num_labels=1)),
        "encoder": hf.BertModel(hf.BertConfig(**SIZES)),
        "ranker": hf.BertForSequenceClassification(hf.BertConfig(num_labels=1, **SIZES)),
        "masked": hf.BertForMaskedLM(hf.BertConfig(**SIZES)),
    }.items():
        model.save_pretrained(folder / name)
        tokenizer().save_pretrained(folder / name)
    gc.freeze()  # each train() collects garbage, which is slow with so much imported
    yield folder
    gc.unfreeze()


def said(role, texts):
    return [[{"role": role, "content": text}] for text in texts]


PROMPTS = {"prompt": TEXTS}
PAIRS = {**PROMPTS, "chosen": [" a b"] * 8, "rejected": [" c d e"] * 8}
LABELLED = {**PROMPTS, "completion": [" a b", " c d e"] * 4, "label": [True, False] * 4}
CHATS = {
    "messages": [
        question + answer
        for question, answer in zip(
            said("user", TEXTS), said("assistant", TEXTS[::-1]), strict=True
        )
    ]
}
SAMPLES = {"num_generations": 2, "max_completion_length": 4}


def reward(completions, **_):
    return [float(sum(map(ord, str(each))) % 7) for each in completions]


def of_trl(name, data, package="trl", model="policy", given=(), **options):
    def make(models, **arguments):
        module = importlib.import_module(package)
        kind = hf.AutoModelForCausalLM if model == "policy" else hf.LlamaForSequenceClassification
        others = {
            "reward_funcs": lambda: reward,
            "teacher_model": lambda: kind.from_pretrained(models / "teacher"),
            "ref_model": lambda: kind.from_pretrained(models / "policy"),
        }
        return getattr(module, f"{name}Trainer")(
            model=kind.from_pretrained(models / model),
            args=getattr(module, f"{name}Config")(**options, **arguments),
            train_dataset=datasets.Dataset.from_dict(data),
            processing_class=tokenizer(),
            **{key: others[key]() for key in given},
        )

    return make


def experimental(name, module, data, **options):
    return of_trl(name, data, f"trl.experimental.{module}", **options)


def sentence_pairs(label):
    return datasets.Dataset.from_dict({"a": TEXTS, "b": TEXTS[::-1], "label": label * 4})


def sentence_trainer(models, **arguments):
    model = st.SentenceTransformer(str(models / "encoder"), device="cpu")
    loss = sentence_transformer.losses.SoftmaxLoss(model, 8, 2)
    args = st.SentenceTransformerTrainingArguments(**arguments)
    return st.SentenceTransformerTrainer(model, args, sentence_pairs([0, 1]), loss=loss)


def cross_trainer(models, **arguments):
    model = st.CrossEncoder(str(models / "ranker"), device="cpu")
    loss = cross_encoder.losses.BinaryCrossEntropyLoss(model)
    args = st.CrossEncoderTrainingArguments(**arguments)
    return st.CrossEncoderTrainer(model, args, sentence_pairs([0.0, 1.0]), loss=loss)


def sparse_trainer(models, **arguments):
    model = st.SparseEncoder(str(models / "masked"), device="cpu")
    inner = sparse_encoder.losses.SparseCoSENTLoss(model)
    loss = sparse_encoder.losses.SpladeLoss(model, inner, 0.01, use_document_regularizer_only=True)
    args = st.SparseEncoderTrainingArguments(**arguments)
    return st.SparseEncoderTrainer(model, args, sentence_pairs([0.0, 1.0]), loss=loss)


TRAINERS = {
    "SFT": of_trl("SFT", {"text": TEXTS}),
    "DPO": of_trl("DPO", PAIRS, given=["ref_model"]),
    "KTO": of_trl("KTO", LABELLED, given=["ref_model"]),
    "Reward": of_trl("Reward", PAIRS, model="reward"),
    "GRPO": of_trl("GRPO", PROMPTS, given=["reward_funcs"], **SAMPLES),
    "RLOO": of_trl("RLOO", PROMPTS, given=["reward_funcs"], **SAMPLES),
    "Distillation": of_trl(
        "Distillation", PROMPTS, given=["teacher_model"], max_completion_length=4
    ),
    "CPO": experimental("CPO", "cpo", PAIRS, remove_unused_columns=False),
    "ORPO": experimental("ORPO", "orpo", PAIRS, remove_unused_columns=False),
    "GKD": experimental("GKD", "gkd", CHATS, given=["teacher_model"], lmbda=0.0),
    "GMPO": experimental("GMPO", "gmpo", PROMPTS, given=["reward_funcs"], **SAMPLES),
    "OnlineDPO": experimental(
        "OnlineDPO", "online_dpo", PROMPTS, given=["ref_model", "reward_funcs"], max_new_tokens=4
    ),
    "SentenceTransformer": sentence_trainer,
    "CrossEncoder": cross_trainer,
    "SparseEncoder": sparse_trainer,
}


def weights(trainer):
    parts = {"model": trainer.model, "loss": getattr(trainer, "loss", None)}
    return {
        f"{part}.{name}": tensor.detach().clone()
        for part, module in parts.items()
        if isinstance(module, torch.nn.Module)
        for name, tensor in module.named_parameters()
    }


def trained(make, models, folder, plan=None, keep=False, resume=None, **arguments):
    hf.set_seed(0)
    saves = {"save_strategy": "no" if resume else "steps"}
    trainer = make(models, output_dir=str(folder), **ARGUMENTS | saves | arguments)
    if plan is not None:
        lrplan.transformers.attach(trainer, plan, keep_optimizer=keep)
    before = weights(trainer)
    trainer.train(resume and str(resume / "checkpoint-2"))
    after = weights(trainer)
    assert max((after[name] - before[name]).abs().max() for name in after) > RATE / 2
    return trainer


def assert_same(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_trains_and_resumes_as_it_does_without_a_plan(models, tmp_path, name):
    run = functools.partial(trained, TRAINERS[name], models)
    stock, kept, replaced = (tmp_path / each for each in ("stock", "kept", "replaced"))
    own = {"learning_rate": RATE, "weight_decay": DECAY}
    schedule = {"schedule": "linear"}
    plan = {"lr": RATE, "weight_decay": DECAY, "rules": [NO_DECAY], **schedule}

    whole = run(stock, **own)
    assert_same(whole, run(kept, schedule, keep=True, **own))
    assert_same(whole, run(replaced, plan))

    # Not every trainer resumes exactly by itself, so each is held to its own resumed run.
    resumed = run(tmp_path, resume=stock, **own)
    assert_same(resumed, run(tmp_path, schedule, keep=True, resume=kept, **own))
    assert_same(resumed, run(tmp_path, plan, resume=replaced))
    with one_warning("takes over", "update 2"):
        assert_same(resumed, run(tmp_path, schedule, keep=True, resume=stock, **own))


def test_learning_rate_mapping_is_kept_or_is_named_and_a_rule_takes_its_place(models, tmp_path):
    run = functools.partial(trained, sentence_trainer, models, tmp_path)
    mapping = {"learning_rate_mapping": {"classifier": 0.05}}
    stock = run(learning_rate=RATE, **mapping)
    kept = run({"schedule": "linear"}, keep=True, learning_rate=RATE, **mapping)
    assert_same(stock, kept)
    assert lrplan.torch.run_of(kept.optimizer).lr("loss.classifier", 0) == 0.05
    plan = {"lr": RATE, "schedule": "linear", "rules": [{"match": "loss", "lr": 0.05}]}
    with one_warning("learning_rate_mapping", category=UserWarning):
        assert_same(stock, run(plan, **mapping))


def test_layer_decay_gives_a_loss_the_rate_of_a_head(models, tmp_path):
    trainer = trained(sentence_trainer, models, tmp_path, {"lr": RATE, "layer_decay": 0.5})
    run = lrplan.torch.run_of(trainer.optimizer)
    rates = [run.lr(part) / RATE for part in ("word_embeddings", "layer.0", "layer.1", "loss")]
    assert rates == [0.125, 0.25, 0.5, 1]
