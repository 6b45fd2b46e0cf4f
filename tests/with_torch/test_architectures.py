"""Layer decay on real architectures, with the exponents written out."""

import math

import peft
import pytest
import torch
import transformers as hf

import lrplan.torch

THREE = {"num_hidden_layers": 3}
VIT = "vit.encoder.layer" if hf.__version__.startswith("4.") else "vit.layers"


def stack(prefix, count=3):
    return {f"{prefix}.{index}.": count - index for index in range(count)}


LLAMA = {"model.embed_tokens": 4, **stack("model.layers"), "model.norm": 0, "lm_head": 0}
# The first prefix that fits a name gives its exponent.
CASES = {
    "bert": (
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**THREE)),
        {"bert.embeddings": 4, **stack("bert.encoder.layer"), "bert.pooler": 0, "classifier": 0},
    ),
    "bert, tied": (
        lambda: hf.BertForMaskedLM(hf.BertConfig(**THREE)),
        {"bert.embeddings": 4, **stack("bert.encoder.layer"), "cls.predictions": 0},
    ),
    "gpt2": (
        lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=3)),
        {"transformer.w": 4, **stack("transformer.h"), "transformer.ln_f": 0},
    ),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**THREE)), LLAMA),
    "mixtral": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**THREE)), LLAMA),
    "opt": (
        lambda: hf.OPTModel(hf.OPTConfig(**THREE, word_embed_proj_dim=8)),
        {"decoder.embed": 4, "decoder.project_in": 4, **stack("decoder.layers"), "decoder.": 0},
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**THREE)),
        {"vit.embeddings": 4, **stack(VIT), "vit.layernorm": 0, "classifier": 0},
    ),
    "dinov2": (
        lambda: hf.Dinov2Model(hf.Dinov2Config(**THREE)),
        {"embeddings": 4, **stack("encoder.layer"), "layernorm": 0},
    ),
    "resnet": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(depths=[2, 1, 2, 1])),
        {
            "resnet.embedder": 7,
            "resnet.encoder.stages.0.layers.0": 6,
            "resnet.encoder.stages.0.layers.1": 5,
            "resnet.encoder.stages.1.layers.0": 4,
            "resnet.encoder.stages.2.layers.0": 3,
            "resnet.encoder.stages.2.layers.1": 2,
            "resnet.encoder.stages.3.layers.0": 1,
            "classifier": 0,
        },
    ),
    "swin": (
        lambda: hf.SwinModel(hf.SwinConfig(depths=[2, 1, 2], num_heads=[3, 6, 12])),
        {
            "embeddings": 6,
            "encoder.layers.0.blocks.0": 5,
            "encoder.layers.0.blocks.1": 4,
            "encoder.layers.0.downsample": 4,
            "encoder.layers.1.blocks.0": 3,
            "encoder.layers.1.downsample": 3,
            "encoder.layers.2.blocks.0": 2,
            "encoder.layers.2.blocks.1": 1,
            "layernorm": 0,
        },
    ),
    "convnext": (
        lambda: hf.ConvNextModel(
            hf.ConvNextConfig(num_stages=2, depths=[1, 2], hidden_sizes=[4, 8])
        ),
        {
            "embeddings": 4,
            "encoder.stages.0.layers.0": 3,
            "encoder.stages.1.downsampling_layer": 3,
            **stack("encoder.stages.1.layers", 2),
            "layernorm": 0,
        },
    ),
    "clip": (
        lambda: hf.CLIPModel(
            hf.CLIPConfig(text_config={"num_hidden_layers": 2}, vision_config=THREE)
        ),
        {
            "text_model.embeddings": 3,
            **stack("text_model.encoder.layers", 2),
            "text_model.final_layer_norm": 0,
            "vision_model.embeddings": 4,
            "vision_model.pre_layrnorm": 4,
            **stack("vision_model.encoder.layers"),
            "vision_model.post_layernorm": 0,
            "logit_scale": 0,
            "text_projection": 0,
            "visual_projection": 0,
        },
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(num_layers=3, num_decoder_layers=2)),
        {
            "shared": 4,
            **stack("encoder.block"),
            **stack("decoder.block", 2),
            "encoder.final_layer_norm": 0,
            "decoder.final_layer_norm": 0,
        },
    ),
    "t5, one block": (
        lambda: hf.T5EncoderModel(hf.T5Config(num_layers=1)),
        {"shared": 2, "encoder.block.0": 1, "encoder.final_layer_norm": 0},
    ),
    "whisper": (
        lambda: hf.WhisperForConditionalGeneration(
            hf.WhisperConfig(encoder_layers=3, decoder_layers=2)
        ),
        {
            "model.encoder.conv": 4,
            **stack("model.encoder.layers"),
            "model.encoder.layer_norm": 0,
            "model.decoder.embed": 3,
            **stack("model.decoder.layers", 2),
            "model.decoder.layer_norm": 0,
        },
    ),
    "lora": (
        lambda: peft.get_peft_model(
            hf.LlamaForSequenceClassification(hf.LlamaConfig(**THREE)),
            peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj", "embed_tokens"]),
        ),
        {
            "base_model.model.model.embed_tokens": 4,
            **stack("base_model.model.model.layers"),
            "base_model.model.score": 0,
        },
    ),
    "torch's own": (
        lambda: torch.nn.Transformer(8, 2, 3, 2, batch_first=True),
        {
            **stack("encoder.layers"),
            **stack("decoder.layers", 2),
            "encoder.norm": 0,
            "decoder.norm": 0,
        },
    ),
}


@pytest.mark.parametrize("architecture", CASES)
def test_layer_decay_finds_the_blocks_unaided(architecture):
    build, exponents = CASES[architecture]
    with torch.device("meta"):
        model = build()
    run = lrplan.torch.optimizer(model, {"lr": 1, "layer_decay": 0.5}).run
    names = [name for name, param in model.named_parameters() if param.requires_grad]
    prefixes = {name: next((p for p in exponents if name.startswith(p)), name) for name in names}
    assert set(prefixes.values()) == set(exponents)
    assert {n: -math.log2(run.lr(n)) for n in names} == {n: exponents[prefixes[n]] for n in names}
