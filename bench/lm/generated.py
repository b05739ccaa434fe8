"""Generated examples and random models, so that a benchmark needs no data set and, if asked, no download."""

import json
from pathlib import Path
from typing import Any

import numpy as np

# Common words, which a tokenizer trained on English holds as one token each.
WORDS = (  # noqa: SIM905
    "the of and to in is that for on with as by at from each many how much more than she he they has buys sells makes "
    "total cost day week hour money book apple box car friend school water house tree first second half two three four "
    "five ten left after before then so if every number time price small large red green new old"
).split()
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' + message.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"
)
_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
# All but the first have the sizes of Llama 3.2 1B and of the Llama 3.1 models.
SHAPES = {
    "random-tiny": (512, 32, 64, 2, 4, 2, True),
    "random-1b": (128256, 2048, 8192, 16, 32, 8, True),
    "random-8b": (128256, 4096, 14336, 32, 32, 8, False),
    "random-70b": (128256, 8192, 28672, 80, 64, 8, False),
    "random-405b": (128256, 16384, 53248, 126, 128, 8, False),
}


def words(count: int, rng: np.random.Generator) -> str:
    return " ".join(rng.choice(WORDS, count))


def records(count: int, *, pairs: bool = False, scale: float = 1.0) -> list[dict[str, Any]]:
    """Chats of uneven length. The prompts have about 60 words and the answers about 130, times `scale`."""
    rng = np.random.default_rng(0)

    def turn(role: str, median: int, spread: float) -> list[dict[str, str]]:
        return [{"role": role, "content": words(2 + int(scale * median * rng.lognormal(0, spread)), rng)}]

    answers = ("chosen", "rejected") if pairs else ("completion",)
    return [
        {"prompt": turn("user", 58, 0.35)} | {key: turn("assistant", 120, 0.45) for key in answers}
        for _ in range(count)
    ]


def model_config(name: str) -> dict[str, Any]:
    config: dict[str, Any] = dict(zip(_FIELDS, SHAPES[name], strict=True))
    config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16", "hidden_act": "silu"}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 131072}
    config |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return config


def write_model(name: str, folder: Path) -> None:
    """Write a Llama of the shape `name`, with random weights and a small tokenizer."""
    write_weights(model_config(name), folder)
    _write_tokenizer(folder)


def write_weights(values: dict[str, Any], folder: Path) -> None:
    """Write a model of any family with `values` as its config and random bfloat16 weights, a module to a file."""
    import ml_dtypes
    from safetensors.numpy import save_file

    from jaxlora.models.families import read_config

    # Drawing eight billion numbers would take minutes, so tensors repeat a pool of prime length from random offsets.
    rng, config = np.random.default_rng(0), read_config(values, "config")
    pool = (0.02 * rng.standard_normal(1_000_003)).astype(ml_dtypes.bfloat16)

    def tensor(site: Any, part: str) -> np.ndarray:
        if site.kind == "norm" and part == "weight":
            return np.full(site.shape, 1 - config.norm.offset, pool.dtype)
        return np.resize(np.roll(pool, rng.integers(pool.size)), site.file_shape(part))

    folder.mkdir(parents=True)
    homes = {}
    for number, site in enumerate(config.stored_sites, 1):
        file = f"model-{number:05}-of-{len(config.stored_sites):05}.safetensors"
        tensors = {site.tensor_name(path, part): tensor(site, part) for path in site.paths for part in site.parts}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(tensors, file)
    (folder / "config.json").write_text(json.dumps(values))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def _write_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=["<|pad|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" " + " ".join(WORDS)], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|pad|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
