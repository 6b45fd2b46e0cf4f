"""`--model` on files of weights, and on Hugging Face folders."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from helpers import refused
from safetensors.torch import save_file
from torch import nn
from torch_helpers import Net, train

from lrplan import tools

NAMES = list(Net().state_dict())
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
LLAMA = transformers.LlamaConfig(num_hidden_layers=1, **SIZES)

pytestmark = [
    pytest.mark.usefixtures("command"),
    pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage is"),
]


def read(model, **key):
    """Whether each parameter is frozen, by name, and all that is said."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        rows = tools.show({"lr": 1}, model, **key).state_dict()["models"][0]["params"]
    return {row[0]: row[-1] for row in rows}, "\n".join(str(note.message) for note in notes)


def save_tensors(name, tensors):
    Path(name).parent.mkdir(exist_ok=True)
    save_file(tensors, name)


def test_the_model_is_taken_before_a_larger_average_and_a_key_picks_the_other():
    average = nn.ModuleDict({"online": Net(), "average": Net()}).state_dict()
    torch.save({"ema": average, "model_state_dict": Net().state_dict()}, "last.pt")
    names, said = read("last.pt")
    assert list(names) == NAMES
    assert 'taken to be "model_state_dict", not "ema"; --key' in said
    names, said = read("last.pt", key="ema")
    assert (list(names), "taken" in said) == (list(average), False)
    with refused("picks nothing", '"ema", "model_state_dict"'):
        read("last.pt", key="net")


def test_of_unnamed_models_the_largest_is_taken_and_the_others_are_listed(command):
    torch.save({"critic": nn.Linear(2, 1).state_dict(), "generator": Net().state_dict()}, "gan.pt")
    assert '"generator", not "critic"' in command("init", "--model", "gan.pt").err
    assert "blocks" not in command("init", "--model", "gan.pt", "--key", "critic").out


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RMSprop])
def test_an_optimizers_state_is_no_model(kind):
    train(model := Net(), optimizer := kind(model.parameters(), 0.1, momentum=0.9), range(1))
    torch.save(optimizer.state_dict(), "optimizer.pt")
    with refused("no model"):
        read("optimizer.pt")


@pytest.mark.parametrize("is_zip", [True, False])
def test_complex_tied_and_sparse_tensors(is_zip):
    model = nn.ModuleDict({"a": nn.Linear(2, 2, False, dtype=torch.cfloat), "b": nn.Identity()})
    model.b.weight = model.a.weight
    model.register_buffer("edges", torch.eye(3, dtype=torch.long).to_sparse())
    torch.save(model.state_dict(), "net.pt", _use_new_zipfile_serialization=is_zip)
    assert list(read("net.pt")[0]) == ["a.weight"]


def test_a_distributed_checkpoint():
    train(model := Net(), optimizer := torch.optim.Adam(model.parameters()), range(1))
    dcp.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, checkpoint_id="last")
    names, said = read("last")
    assert (sorted(names), "taken" in said) == (sorted(NAMES), False)


@pytest.mark.parametrize("source", ["net", "net/model-00001-of-00003.safetensors"])
def test_shards_are_read_together_and_a_missing_one_is_noticed(source):
    for number in (1, 3, 2):
        if number == 2:
            with refused("2 of the 3 shards"):
                read(source)
        tensors = {f"layers.{number}.weight": torch.ones(2, 2)}
        save_tensors(f"net/model-0000{number}-of-00003.safetensors", tensors)
    save_tensors("net/consolidated.safetensors", Net().state_dict())
    Path("net/._model.safetensors").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X")
    assert list(read(source)[0]) == [f"layers.{number}.weight" for number in (1, 2, 3)]
    assert sorted(read("net", key="consolidated.safetensors")[0]) == sorted(NAMES)


@pytest.mark.parametrize(
    ("weight", "tables"),
    [("weight", ["weight.absmax", "weight.quant_map"]), ("qweight", ["scales"])],
    ids=["bitsandbytes", "gptq"],
)
def test_a_quantized_weight_is_frozen_and_its_tables_are_left_out(weight, tables):
    tensors = {f"fc.{name}": torch.ones(2) for name in ("bias", *tables)}
    save_file({**tensors, f"fc.{weight}": torch.zeros(2, 1, dtype=torch.uint8)}, "a.safetensors")
    names, said = read("a.safetensors")
    assert (names, "quantized" in said) == ({"fc.bias": False, f"fc.{weight}": True}, True)


@pytest.mark.parametrize("damage", [{"dtype": None}, {"shape": "1"}, {"data_offsets": [0]}])
def test_a_damaged_header_is_refused(damage):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4], **damage}})
    Path("a.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header.encode() + bytes(4)
    )
    with refused("cannot be read as safetensors"):
        read("a.safetensors")


class Scorer(transformers.LlamaPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.model = transformers.LlamaModel(config)
        self.value_head = nn.Linear(8, 1)
        self.post_init()


def test_a_subclass_keeps_its_head_or_it_is_said_to_be_missing():
    Scorer(LLAMA).save_pretrained("saved")
    names, said = read("saved")
    assert (names.keys(), "no Scorer" in said) == (Scorer(LLAMA).state_dict().keys(), True)
    config = json.loads(Path("saved/config.json").read_text())
    Path("saved/config.json").write_text(json.dumps({**config, "model_type": "our_own"}))
    assert read("saved")[0] == names
    Path("saved/config.json").write_text(json.dumps({**config, "architectures": ["LlamaModel"]}))
    assert 'LlamaModel lacks "value_head"' in read("saved")[1]
    Path("saved/config.json").write_text(json.dumps(config))
    Path("saved/model.safetensors").unlink()
    assert "no Scorer, so this is a bare LlamaModel" in read("saved")[1]


@pytest.mark.parametrize(
    "name",
    ["LlamaForCausalLM", "MixtralForCausalLM", "ViTModel", "CLIPTextModel", "BertForMaskedLM"],
)
def test_nothing_is_said_of_a_class_that_transformers_has_though_it_renames_weights(name):
    kind = getattr(transformers, name)
    (model := kind(kind.config_class(num_hidden_layers=1, **SIZES))).save_pretrained("saved")
    for source in ("saved", "saved/config.json"):
        assert read(source) == (dict.fromkeys(dict(model.named_parameters()), False), "")
