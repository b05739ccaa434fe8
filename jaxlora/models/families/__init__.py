"""The families of models. Each file turns a config's values into blocks and tensor names, and has no forward pass."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

from jaxlora.errors import InputError, check_choice, check_number, logger
from jaxlora.models.classifiers import with_head
from jaxlora.models.config import ModelConfig
from jaxlora.models.families.multimodal import MULTIMODAL, as_whole_model, text_values
from jaxlora.models.families.values import Family, Values
from jaxlora.models.quantization import read_quantization

_MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gpt2", "gpt_neox", "phi3", "gemma2", "smollm3", "olmo2"),
    *("olmo3", "granite", "ministral", "ministral3", "lfm2", "qwen3_5_text", "mixtral", "qwen3_moe", "gpt_oss"),
    *("gemma4_text", "gemma4_unified_text", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe_text", "lfm2_moe"),
    *("deepseek_v3", "glm4_moe_lite", "qwen2_5_vl_text", "qwen3_vl_text"),
)
FAMILIES: dict[str, Family] = {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in _MODEL_TYPES}

_UNSUPPORTED = (
    *("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention", "per_layer_config"),
    *("add_cross_attention", "scale_attn_by_inverse_layer_idx"),
)
# The base's own noise. Published configs keep that of their pretraining, and the frozen base runs without it.
_NOISE = ("attention_dropout", "hidden_dropout", "resid_pdrop", "embd_pdrop", "attn_pdrop", "router_jitter_noise")


def read_config(given: Mapping[str, Any], where: object) -> ModelConfig:
    """The architecture that config.json's values describe. What is not implemented is refused by name."""
    try:
        check_choice("model_type", given.get("model_type"), [*FAMILIES, *MULTIMODAL])
        is_whole = given["model_type"] in MULTIMODAL
        config = as_whole_model(_read(text_values(given)), given) if is_whole else _read(given)
        storage = config.storage._replace(quantized=read_quantization(given, config.model_type))
        return with_head(dataclasses.replace(config, storage=storage), given)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def _read(given: Mapping[str, Any]) -> ModelConfig:
    check_choice("the text model's model_type", given["model_type"], FAMILIES)
    family = FAMILIES[given["model_type"]]
    values = Values({**family.defaults, **given})
    for field in _UNSUPPORTED:
        if values.get(field) and field not in family.reads:
            raise InputError(f"{field} is {values[field]!r}, and jaxlora implements this family only without it.")
    if noise := [field for field in _NOISE if values.get(field)]:
        logger.info("The base runs without its own %s, as after model.eval().", " and ".join(noise))
    if not values.get("is_causal", True):
        raise InputError("is_causal is false, and jaxlora implements only causal attention.")
    config = family.read(values)
    if "router_aux_loss_coef" not in family.defaults or not config.experts:
        return config
    check_number("router_aux_loss_coef", values["router_aux_loss_coef"], least=0)
    coefficient, is_on = values["router_aux_loss_coef"], values.switch("output_router_logits")
    return dataclasses.replace(config, router_aux_loss_coef=coefficient, output_router_logits=is_on)
