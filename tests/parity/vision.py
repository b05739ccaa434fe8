"""Tiny whole checkpoints that read images. Import this after `pytest.importorskip("peft")`."""

import json
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tests import families
from tests.parity import reference
from tests.tiny import CONFIG

_ROWS_AND_COLUMNS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_IDEFICS = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
_IDEFICS |= {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
_QWEN = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_GEMMA3 = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA4 = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
_GEMMA4 |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_FIRST_MARKER = 4  # After <pad>, <bos>, <eos> and <turn>.
_TEXT = CONFIG | {"vocab_size": 320, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:{% endif %}"
)
_SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 24, "depth": 3, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 2}


def _family(text, vision, markers, image, processor, images, **config):
    """`image` is what the template writes for one. `processor` and `images` are the processors' own settings."""
    ids = {f"{name}_id": number for number, name in enumerate(markers, _FIRST_MARKER)}
    config = {"text_config": _TEXT | text, "vision_config": vision, **ids, **config}
    return {"config": config, "markers": markers, "image": image, "processor": processor, "images": images}


def _idefics(name):
    """A tile of 12 pixels has 3 x 3 tokens, and a picture has up to 2 x 2 tiles and the global one."""
    images = {"image_processor_type": f"{name}ImageProcessor", "resample": 1, **_HALVES}
    images |= {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 12}}
    processor = {"processor_class": f"{name}Processor", "image_seq_len": 9}
    return _family({}, _SIGLIP | {"image_size": 12, "patch_size": 2}, _IDEFICS, "<image>", processor, images)


def _qwen(text_type, text, vision, name="Qwen3VL"):
    """A token covers 4 x 4 pixels, and a picture has 4 to 24 of them."""
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "merge_size": 2, **_HALVES}
    images |= {"temporal_patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 384}}
    image, processor = "<|vision_start|><|image_pad|><|vision_end|>", {"processor_class": f"{name}Processor"}
    return _family(text | {"model_type": text_type}, _QWEN_VISION | vision, _QWEN, image, processor, images)


def _text(family, **changes):
    return families.FAMILIES[family]["text_config"] | _TEXT | {"model_type": f"{family}_text"} | changes


_HYBRID = {"rope_parameters": {"rope_theta": 100, "partial_rotary_factor": 0.75, "mrope_section": [3, 2, 1]}}
_GRID = {"num_position_embeddings": 25}

# Each has what sets its family apart switched on. Gemma's images have more tokens than its window.
FAMILIES = {
    "idefics3": _idefics("Idefics3"),
    "smolvlm": _idefics("SmolVLM"),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl_text",
        {"rope_theta": 100, "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}},
        {"window_size": 8, "fullatt_block_indexes": [1]},
        "Qwen2_5_VL",
    ),
    "qwen3_vl": _qwen(
        "qwen3_vl_text",
        {"head_dim": 12, "num_hidden_layers": 3, "rope_parameters": {"rope_theta": 100, "mrope_section": [3, 2, 1]}},
        _GRID | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5": _qwen("qwen3_5_text", _text("qwen3_5", **_HYBRID), _GRID),
    "qwen3_5_moe": _qwen("qwen3_5_moe_text", _text("qwen3_5_moe", **_HYBRID), _GRID),
    "gemma3": _family(
        _text("gemma3"),
        _SIGLIP | {"image_size": 12, "patch_size": 2, "vision_use_head": False},
        _GEMMA3,
        "<start_of_image>",
        {"processor_class": "Gemma3Processor", "image_seq_length": 9},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 12, "width": 12}, "resample": 2, **_HALVES},
        mm_tokens_per_image=9,
        image_token_index=4,
        boi_token_index=5,
        eoi_token_index=6,
    ),
    # A token covers 4 x 4 pixels. The processor allows no fewer than 70 as the most of a picture.
    "gemma4": _family(
        families.FAMILIES["gemma4_text"]
        | {"model_type": "gemma4_text", "vocab_size_per_layer_input": 320, "use_bidirectional_attention": "vision"},
        _SIGLIP
        | {"num_key_value_heads": 1, "head_dim": 12, "patch_size": 2, "pooling_kernel_size": 2}
        | {"position_embedding_size": 160, "use_clipped_linears": True, "standardize": True},
        _GEMMA4,
        "<|image|>",
        {"processor_class": "Gemma4Processor", "image_seq_length": 70},
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "pooling_kernel_size": 2}
        | {"max_soft_tokens": 70},
    ),
}


def write_checkpoint(folder, family, *, seed=0):
    """Write a random model with its tokenizer, chat template and processor files, and return transformers' model."""
    folder, own = Path(folder), FAMILIES[family]
    model = reference.write_reference(folder, family, seed=seed, **own["config"])
    if family == "gemma4":
        generator = torch.Generator().manual_seed(seed)
        for name, buffer in model.model.vision_tower.named_buffers():
            if name.endswith(("_min", "_max", "std_bias", "std_scale")):
                buffer.copy_((1 + torch.rand(buffer.shape, generator=generator)) * (-1 if "_min" in name else 1))
        model.save_pretrained(folder)
    _write_tokenizer(folder, own["markers"], _ROWS_AND_COLUMNS * (own["markers"] is _IDEFICS))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("IMAGE", own["image"]))
    (folder / "processor_config.json").write_text(json.dumps(own["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(own["images"]))
    return model


def _write_tokenizer(folder, markers, more):
    """One token for each byte, after the special ones."""
    special = ["<pad>", "<bos>", "<eos>", "<turn>", *markers.values(), *more]
    names = special + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names += [f"unused{number}" for number in range(_TEXT["vocab_size"] - len(names))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: n for n, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    values = {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": markers}
    values |= {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(values))


def load_processor(folder):
    """transformers' processor, without the parts for video and sound. Those for video need torchvision."""
    folder = Path(folder)
    settings = json.loads((folder / "processor_config.json").read_text())
    images = json.loads((folder / "preprocessor_config.json").read_text())["image_processor_type"]
    # SmolVLM's differs only in what it does with video, for which it needs another package.
    kind = getattr(transformers, settings.pop("processor_class").replace("SmolVLM", "Idefics3"))
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": tokenizer}
    parts["image_processor"] = getattr(transformers, f"{images}Pil").from_pretrained(folder)
    return unchecked(**parts, chat_template=tokenizer.chat_template, **settings)


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def inputs(processor, messages, images, *, prompt=False):
    """The keyword arguments of transformers' model for one conversation, whose image parts take `images` in order."""
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt)
    return dict(
        processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")
    )
