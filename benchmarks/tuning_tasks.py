"""The tasks of the tuning benchmark. A run of each takes about a second on one core."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import tuning_data as data
from torch import nn

import lrplan.torch

RESNET, MINILM = "resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
DINO, DISTILBERT = "facebook/dinov2-small", "distilbert/distilbert-base-uncased"
RESNET50, RERANKER = "resnet50.a1_in1k", "cross-encoder/ms-marco-MiniLM-L6-v2"
ROBERTA, BERT = "FacebookAI/roberta-base", "google-bert/bert-base-uncased"
T5 = "google-t5/t5-small"
PLAN = {
    "weight_decay": 0.01,
    "schedule": [{"warmup": "10%"}, "cosine"],
    "rules": [{"kind": ["bias", "norm"], "wd_mult": 0, "optional": True}],
}


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


@dataclass(frozen=True)
class Task:
    name: str
    build: Callable  # gives the model
    splits: Callable
    total: int
    batch: int
    keys: dict = field(default_factory=dict)  # of the plan
    criterion: Callable = cross_entropy
    samples: int | None = None  # how many to train on
    head: str | None = None  # a new one on a pretrained model, which the grid also tries faster
    grid: tuple = (1e-4, 1e-1)
    set_aside: bool = False

    @property
    def plan(self):
        return PLAN | self.keys

    def start(self, seed):
        """A model, its loss function and its batches."""
        inputs, targets = (each[: self.samples] for each in self.splits()[0])
        random, needed = data.seeded(seed), self.total * self.batch
        epochs = [
            torch.randperm(len(inputs), generator=random) for _ in range(0, needed, len(inputs))
        ]
        torch.manual_seed(seed)
        model = self.build().train()
        batches = torch.cat(epochs)[:needed].split(self.batch)
        return model, lambda rows: self.criterion(model(inputs[rows]), targets[rows]), batches

    @torch.no_grad()
    def held_out(self, model, split):
        inputs, targets = self.splits()[split]
        return self.criterion(model.eval()(inputs), targets).item()

    def train(self, plan, seed):
        model, loss, batches = self.start(seed)
        optimizer = lrplan.torch.optimizer(model, plan, total=self.total)
        for batch in batches:
            loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(self.norm2(x))))


class Gpt(nn.Module):
    """With torch's own initialisation, or else with GPT-2's and its tied head."""

    def __init__(self, like_gpt2=False, width=48):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(data.LETTERS, width), nn.Embedding(32, width)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, data.LETTERS, bias=False)
        if like_gpt2:
            self.head.weight = self.tokens.weight
            for name, weight in self.named_parameters():
                if "norm" not in name:
                    nn.init.normal_(weight, std=0.02 if weight.dim() > 1 else 0)

    def forward(self, x):
        return self.head(self.norm(self.blocks(self.tokens(x) + self.positions.weight)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.lstm = nn.Embedding(data.LETTERS, 32), nn.LSTM(32, 96, batch_first=True)
        self.head = nn.Linear(96, data.LETTERS)

    def forward(self, x):
        return self.head(self.lstm(self.tokens(x))[0])


class Masked(nn.Module):
    """Torch's own encoder, with norms after its layers and with dropout. It fills in letters."""

    def __init__(self, width=48):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(data.LETTERS + 1, width), nn.Embedding(16, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(width, data.LETTERS)

    def forward(self, x):
        return self.head(self.encoder(self.tokens(x) + self.positions.weight))


class NeoX(nn.Module):
    def __init__(self):
        from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

        super().__init__()
        sizes = {"vocab_size": data.LETTERS, "hidden_size": 48, "intermediate_size": 144}
        config = GPTNeoXConfig(**sizes, num_hidden_layers=2, num_attention_heads=3)
        self.model = GPTNeoXForCausalLM(config)

    def forward(self, x):
        return self.model(x, use_cache=False).logits


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def stage(kind, inputs, outputs, *sizes):
            return nn.Sequential(kind(inputs, outputs, *sizes), nn.GroupNorm(4, outputs), nn.SiLU())

        self.stem, self.down = stage(nn.Conv2d, 3, 16, 3, 1, 1), stage(nn.Conv2d, 16, 32, 4, 2, 1)
        self.up, self.out = stage(nn.ConvTranspose2d, 32, 16, 2, 2), nn.Conv2d(32, 3, 3, 1, 1)

    def forward(self, x):
        return self.out(torch.cat([near := self.stem(x), self.up(self.down(near))], 1))


def cnn():
    def stage(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()

    stages = (*stage(1, 16, 1), *stage(16, 32, 2), *stage(32, 64, 2))
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def lenet():
    convolutions = nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    return nn.Sequential(
        *convolutions, nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def denoiser():
    layers = [nn.Flatten()]
    for inputs, outputs in ((192, 128), (128, 64), (64, 128)):
        layers += nn.Linear(inputs, outputs), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(128, 192), nn.Unflatten(1, (3, 8, 8)))


def mixer():
    from timm.models import MlpMixer

    return MlpMixer(10, img_size=12, in_chans=1, patch_size=4, num_blocks=2, embed_dim=48)


def mobilenet():
    from timm.models._efficientnet_blocks import InvertedResidual

    stem = nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()
    blocks = InvertedResidual(16, 16, exp_ratio=2), InvertedResidual(16, 48, stride=2, exp_ratio=4)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))


def densenet():
    from timm.models.densenet import DenseBlock

    stem, block = nn.Conv2d(1, 16, 3, 2, 1), DenseBlock(3, 16, bn_size=2, growth_rate=12)
    pooling = nn.BatchNorm2d(52), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(stem, block, *pooling, nn.Linear(52, 10))


def regnet():
    from timm.models.regnet import Bottleneck

    stem = nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()
    blocks = Bottleneck(16, 32, stride=2, group_size=8), Bottleneck(32, 32, group_size=8)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def colour_guesser():
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(512, 3))


class WithHead(nn.Module):
    def __init__(self, body, features, width, classes):
        super().__init__()
        self.body, self.head = copy.deepcopy(body), nn.Linear(width, classes)
        self.features = features

    def forward(self, x):
        return self.head(self.features(self.body, x))


def with_fewer_tokens(body, name):
    table = body.get_input_embeddings().weight.detach()[data.snippets(name)[1]]
    body.set_input_embeddings(nn.Embedding.from_pretrained(table, freeze=False))
    return body


@functools.cache
def pretrained(name):
    """The first layers of a public model, or a small CNN or GPT that is trained here."""
    import timm
    from transformers import AutoModel, T5EncoderModel, logging

    logging.set_verbosity_error()  # or the layers that are left out are listed amid the table
    logging.disable_progress_bar()
    with torch.random.fork_rng([]):
        if name in (RESNET, RESNET50):
            whole = timm.create_model(name, pretrained=True)
            stem = whole.conv1, whole.bn1, whole.act1, whole.maxpool
            blocks = (*whole.layer1, whole.layer2[0]) if name == RESNET else whole.layer1[:2]
            return nn.Sequential(*stem, *blocks)
        if name == DINO:
            return AutoModel.from_pretrained(name, num_hidden_layers=1, use_mask_token=False)
        if name in (MINILM, RERANKER, ROBERTA, BERT):
            depth = 2 if name == RERANKER else 1
            body = AutoModel.from_pretrained(name, num_hidden_layers=depth, add_pooling_layer=False)
            return with_fewer_tokens(body, name)
        if name == DISTILBERT:
            return with_fewer_tokens(AutoModel.from_pretrained(name, n_layers=1), name)
        if name == T5:
            return with_fewer_tokens(T5EncoderModel.from_pretrained(name, num_layers=1), name)
        if name == "cnn":
            task = Task(name, cnn, lambda: five_digits(0), 400, 32)
            return task.train(task.plan | {"lr": 5e-3}, seed=0)[:-1]
        task = Task(name, lambda: Gpt(True), lambda: data.letters("manual"), 1500, 16)
        return task.train(task.plan | {"lr": 5e-3}, seed=0)


def resnet():
    return WithHead(pretrained(RESNET), lambda body, x: body(x).mean((2, 3)), 128, 10)


def minilm():
    return encoder(MINILM)


def resnet50():
    return WithHead(pretrained(RESNET50), lambda body, x: body(x).mean((2, 3)), 256, 10)


def reranker():
    return WithHead(pretrained(RERANKER), lambda body, x: body(x)[0][:, 0], 384, 8)


def encoder(name):
    body = pretrained(name)
    return WithHead(body, lambda body, x: body(x)[0].mean(1), body.config.hidden_size, 8)


def knows_five_digits():
    return WithHead(pretrained("cnn"), lambda body, x: body(x), 64, 5)


def dino():
    return WithHead(pretrained(DINO), lambda body, x: body(x)[0].mean(1), 384, 10)


def distilbert():
    model = encoder(DISTILBERT)
    model.head = nn.Sequential(nn.Linear(768, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 8))
    return model


def with_lora(model, *layers, trained=()):
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(r=8, lora_alpha=16, target_modules=layers), model)
    for name in trained:
        model.get_submodule(name).requires_grad_()
    return model


def read_the_manual():
    return copy.deepcopy(pretrained("gpt"))


def text(kind):
    return lambda: data.letters(kind)


def snippets():
    return data.snippets(MINILM)[0]


def small_digits():
    return data.digits(12, noise=0.15, held_out=4)


def five_digits(half):
    return [(x[y // 5 == half], y[y // 5 == half] % 5) for x, y in small_digits()]


def colour_digits():
    return data.digits(16, 3)


FINE = {"head": "head", "grid": (3e-5, 3e-2)}
SGD = {"optimizer": {"sgd": {"momentum": 0.9}}, "weight_decay": 5e-4}
TASKS = [
    Task("transformer", Gpt, text("manual"), 200, 12),
    Task("CNN", cnn, small_digits, 200, 32, grid=(3e-4, 3e-1)),
    Task("ResNet, new head", resnet, colour_digits, 100, 16, **FINE),
    Task("MiniLM, new head", minilm, snippets, 60, 12, **FINE),
    Task("GPT, trained further", read_the_manual, text("source"), 150, 12, grid=(3e-5, 3e-2)),
    Task(
        "GPT, LoRA",
        lambda: with_lora(read_the_manual(), "qkv", "up", "down"),
        text("source"),
        120,
        12,
    ),
    Task("ResNet, 60 images", resnet, colour_digits, 80, 16, samples=60, **FINE),
    Task("MiniLM, 96 snippets", minilm, snippets, 48, 12, samples=96, **FINE),
    Task("GPT, 48 lines", read_the_manual, text("source"), 120, 12, samples=48, grid=(1e-5, 1e-2)),
    Task("CNN, SGD", lenet, small_digits, 250, 32, SGD, grid=(1e-3, 1)),
    Task("CNN with BatchNorm, SGD", cnn, small_digits, 200, 32, SGD, grid=(3e-3, 3)),
    Task("GPT, Muon", Gpt, text("source"), 150, 12, {"optimizer": "muon"}),
    Task("LSTM", Recurrent, text("source"), 200, 12),
    Task("denoiser", denoiser, data.patches, 400, 32, criterion=F.mse_loss),
    Task(
        "DINOv2, LoRA, new head",
        lambda: with_lora(dino(), "query", "value", "fc1", trained=["head"]),
        lambda: data.digits(28, 3, held_out=1),
        80,
        16,
        head="head",
    ),
    Task("masked letters", Masked, data.masked_letters, 200, 24),
    Task(
        "U-Net, linear decay",
        UNet,
        data.patches,
        200,
        16,
        {"schedule": [{"warmup": "5%"}, "linear"], "weight_decay": 0.1},
        criterion=F.l1_loss,
    ),
    Task(
        "DistilBERT, head of two layers",
        distilbert,
        lambda: data.snippets(DISTILBERT)[0],
        50,
        12,
        **FINE,
    ),
    Task("MLP-Mixer", mixer, small_digits, 200, 32),
    Task(
        "ResNet-50, 150 images",
        resnet50,
        colour_digits,
        80,
        15,
        {"schedule": [{"warmup": "5%"}, "linear"], "weight_decay": 0.05},
        samples=150,
        **FINE,
    ),
    Task(
        "reranker, new head on [CLS]",
        reranker,
        lambda: data.snippets(RERANKER)[0],
        60,
        12,
        samples=360,
        **FINE,
    ),
    Task(
        "CNN, 80 images of new digits",
        knows_five_digits,
        lambda: five_digits(1),
        100,
        16,
        samples=80,
        head="head",
    ),
    Task("MobileNet", mobilenet, small_digits, 150, 32, grid=(3e-4, 3e-1)),
    Task(
        "RoBERTa, 160 snippets",
        lambda: encoder(ROBERTA),
        lambda: data.snippets(ROBERTA)[0],
        40,
        12,
        samples=160,
        **FINE,
    ),
    Task(
        "colours from 0 to 255",
        colour_guesser,
        data.colours,
        300,
        32,
        criterion=F.mse_loss,
        grid=(3e-4, 3e-1),
    ),
    Task("DenseNet", densenet, small_digits, 150, 32, grid=(3e-4, 3e-1)),
    Task("GPT-NeoX", NeoX, text("manual"), 150, 12, {"weight_decay": 0.1}),
    Task(
        "BERT, LoRA, 240 snippets",
        lambda: with_lora(encoder(BERT), "query", "value", trained=["head"]),
        lambda: data.snippets(BERT)[0],
        60,
        12,
        samples=240,
        head="head",
    ),
    Task("RegNet", regnet, small_digits, 150, 32, grid=(3e-4, 3e-1), set_aside=True),
    Task(
        "T5's encoder, new head",
        lambda: encoder(T5),
        lambda: data.snippets(T5)[0],
        50,
        12,
        head="head",
        set_aside=True,
    ),
    Task(
        "GPT, trained further, SGD",
        read_the_manual,
        text("source"),
        120,
        12,
        SGD,
        grid=(1e-3, 1),
        set_aside=True,
    ),
]
