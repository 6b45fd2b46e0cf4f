"""Other people's models on the meta device, each with its inputs and how to call it."""

import inspect

import torch

SIZE_WORDS = ["atto", "zepto", "femto", "pico", "nano", "xxs", "xxt", "tiny", "_xs", "_t", "small"]
SIZE_WORDS += ["_s", "b0", "18"]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def smallest(names):
    return min(names, key=lambda n: next((i for i, w in enumerate(SIZE_WORDS) if w in n), 99))


def timm_model(name):
    import timm

    with torch.device("meta"):
        model = timm.create_model(name).eval()
    return model, {"image": meta(1, *model.pretrained_cfg["input_size"])}, lambda m, image: m(image)


def torchvision_model(name):
    import torchvision

    detects = name in torchvision.models.list_models(torchvision.models.detection)
    segments = name in torchvision.models.list_models(torchvision.models.segmentation)
    with torch.device("meta"):
        model = torchvision.models.get_model(
            name, **({"weights_backbone": None} if detects or segments else {})
        ).eval()
    if not detects:
        size = 299 if name == "inception_v3" else 224
        return model, {"image": meta(1, 3, size, size)}, lambda m, image: m(image)
    return model, {"image": meta(1, 3, 320, 320)}, _detect


def _detect(model, image):
    """The learned parts of a detector, without the choice of boxes, which needs values."""
    features = model.backbone(image)
    maps = list(features.values())
    if not hasattr(model, "rpn"):
        return model.head(maps)
    model.rpn.head(maps)
    heads = model.roi_heads
    for part in ("box", "mask", "keypoint"):
        if (pool := getattr(heads, f"{part}_roi_pool")) is not None:
            region = torch.nn.functional.interpolate(maps[0], pool.output_size)
            getattr(heads, f"{part}_predictor")(getattr(heads, f"{part}_head")(region))
    return None


def diffusers_model(name):
    import diffusers

    kind = name.partition(":")[0]
    options = {
        "UNet2DConditionModel:xl": {
            "block_out_channels": (320, 640, 1280),
            "down_block_types": ("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
            "up_block_types": (*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
            "transformer_layers_per_block": (1, 2, 4),
        },
        "AutoencoderKL": {
            "block_out_channels": (128, 256, 512, 512),
            "down_block_types": ["DownEncoderBlock2D"] * 4,
            "up_block_types": ["UpDecoderBlock2D"] * 4,
            "layers_per_block": 2,
        },
        "UNet2DModel:deep": {"layers_per_block": 4},
    }.get(name, {})
    with torch.device("meta"):
        model = getattr(diffusers, kind)(**options).eval()
    frames = {"UNet3DConditionModel": (2, 32, 32)}.get(kind, (32, 32))
    wanted = inspect.signature(model.forward).parameters
    # What conditions a U-Net enters all along it, and is no tower of its own.
    given = {"timestep": meta(1)} if "timestep" in wanted else {}
    if "encoder_hidden_states" in wanted:
        given["encoder_hidden_states"] = meta(1, 7, model.config.cross_attention_dim)
    sample = meta(1, model.config.in_channels, *frames)
    return model, {"sample": sample}, lambda m, sample: m(sample, **given)


def transformers_model(name):
    import transformers

    architecture = getattr(transformers, name)
    config = architecture.config_class()
    _shorten(config)
    with torch.device("meta"):
        model = architecture(config).eval()
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        model.set_experts_implementation("batched_mm")  # the others branch on values
    wanted = inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    size = getattr(vision, "image_size", None) or 224
    size = (size, size) if isinstance(size, int) else tuple(size)
    frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
    audio = getattr(config, "audio_config", None) or config
    if hasattr(audio, "max_source_positions") and hasattr(audio, "num_mel_bins"):
        features = meta(1, audio.num_mel_bins, 2 * audio.max_source_positions)
    else:
        bins = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
        features = meta(1, 64, next((getattr(audio, k) for k in bins if hasattr(audio, k)), 80))
    spectrogram = hasattr(config, "max_length") and hasattr(config, "num_mel_bins")
    inputs = {
        "input_ids": torch.full((1, 16), 5),
        "decoder_input_ids": torch.full((1, 16), 5),
        "pixel_values": meta(1, *frames, getattr(vision, "num_channels", 3), *size),
        "input_values": meta(1, 1024, 128) if spectrogram else meta(1, 4000),
        "input_features": features,
        "input_points": meta(1, 1, 2, 2),
    }
    return model, {key: value for key, value in inputs.items() if key in wanted}, None


def _shorten(config):
    """Six blocks show a wrong order as well as sixty do."""
    if (vars(config).get("num_hidden_layers") or 0) > 12 and "out_indices" not in dir(config):
        config.num_hidden_layers = 6
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        if isinstance(vars(config).get(key), int) and vars(config)[key] > 32:
            setattr(config, key, 32)
    if getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            _shorten(part)
