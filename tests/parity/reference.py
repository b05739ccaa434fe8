"""Tiny transformers and PEFT models to compare against. Import this after `pytest.importorskip("peft")`."""

import copy
import functools
import re
import warnings

import jax
import numpy as np
import peft
import torch
import transformers

from jaxlora.batch import Batch
from jaxlora.objectives import SFT
from tests.tiny import CONFIG

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# For a program that runs once, on which optimising would take far longer than it saves.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

WINDOW = 5
SLIDING, FULL = "sliding_attention", "full_attention"
_NO_PAD = {"pad_token_id": None}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": [SLIDING, FULL]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_GEMMA = _WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 24}
_MINISTRAL3 = {
    "head_dim": 12,
    "rope_parameters": _YARN | {"rope_theta": 1e3, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5},
    "max_position_embeddings": 32,
}
_QWEN3_5 = {
    "layer_types": ["linear_attention", FULL] * 2,
    "num_hidden_layers": 4,
    "head_dim": 16,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_GEMMA4 = _WINDOWS | {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 96}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
_TWO_LAYERS = _QWEN3_5 | {"layer_types": ["linear_attention", FULL], "num_hidden_layers": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 20}
# With few heads in the indexer, many scores are exactly zero, and torch breaks such ties in no stated order.
_QWEN4 = _TWO_LAYERS | {"hc_count": 3, "hc_lowrank": 6, "indexer_n_heads": 24, "indexer_head_dim": 10}
_QWEN4 |= {"indexer_budget": 9, "indexer_compress_ratio": 3}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 24, "heads_per_ngram": 2, "ngram_vocab_size_base": 20}
_NGRAMS |= {"make_ngram_vocab_size_divisible_by": 8, "split_ngram_parts": 3, "eos_token_id": [48, 2]}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4}
_LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}


def _multimodal(text_type, text, vision, **config):
    return {"text_config": CONFIG | {"model_type": text_type} | text, "vision_config": _VISION | vision, **config}


# Each has what sets its family apart switched on.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 12},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "gemma3_text": _GEMMA,
    "gpt2": {"n_inner": 40, "max_position_embeddings": 90},
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 100},
    "phi3": _NO_PAD
    | {
        "sliding_window": WINDOW,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 8,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 6.0]},
    },
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "smollm3": _NO_PAD | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    "olmo2": {"attention_bias": True},
    "olmo3": _WINDOWS | {"rope_scaling": _YARN, "rope_theta": 1e3},
    "granite": {
        "embedding_multiplier": 3,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 2,
    },
    "ministral": _WINDOWS | {"head_dim": 12},
    "ministral3": _MINISTRAL3,
    "lfm2": {"num_hidden_layers": 5, "full_attn_idxs": [1, 3], "conv_bias": True, "block_multiple_of": 20},
    "qwen3_5_text": _QWEN3_5,
    "mixtral": {"num_local_experts": 4, "sliding_window": WINDOW},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "mlp_only_layers": [0]},
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "swiglu_limit": 1.0},
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 24,
        "final_logit_softcapping": 2.0,
    },
    "gemma3": _multimodal("gemma3_text", _GEMMA, {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4),
    "mistral3": _multimodal(
        "ministral3", _MINISTRAL3, {"head_dim": 8}, tie_word_embeddings=False, image_token_index=96
    ),
    "qwen3_5": _multimodal("qwen3_5_text", _TWO_LAYERS, _QWEN_VISION),
    "gemma4": _multimodal(
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 12},
        {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "use_clipped_linears": True},
    ),
    "gemma4_unified": _multimodal(
        "gemma4_unified_text",
        _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 2.0},
        {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4},
    ),
    "qwen2_5_vl": _multimodal(
        "qwen2_5_vl_text",
        {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}},
        _QWEN_VISION | {"fullatt_block_indexes": [0]},
    ),
    "qwen3_vl": _multimodal(
        "qwen3_vl_text",
        {"head_dim": 8, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5_moe": _multimodal("qwen3_5_moe_text", _TWO_LAYERS | _SHARED_EXPERT, _QWEN_VISION),
    "qwen4": _multimodal("qwen4_text", _QWEN4, _QWEN_VISION),
    "qwen4_moe": _multimodal(
        "qwen4_moe_text",
        _QWEN4 | _SHARED_EXPERT | _NGRAMS | {"norm_topk_prob": False, "output_gate_type": "sigmoid"},
        _QWEN_VISION,
    ),
    "lfm2_moe": _EXPERTS | {"layer_types": [FULL, "conv"], "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "deepseek_v3": _LATENT
    | {"q_lora_rank": 10, "v_head_dim": 8, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
    | {"n_shared_experts": 2, "attention_bias": True, "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe_lite": _LATENT
    | {"q_lora_rank": None, "v_head_dim": 14, "rope_interleave": False, "mlp_layer_types": ["sparse"] * 2},
}


def _auto_class(config):
    """For a multimodal checkpoint, the class of the whole model."""
    has_towers = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM


def weights(model):
    """The names and tensors of its parameters, and of the buffers that pretraining sets."""
    buffers = ("layer_scalar", "expert_bias", "e_score_correction_bias")
    return [*model.named_parameters(), *(each for each in model.named_buffers() if each[0].endswith(buffers))]


def write_reference(folder, model_type="llama", *, seed=0, **config):
    """Have transformers write a random model with non-trivial norms and biases, and return that model."""
    sizes = {} if "text_config" in config else {name: value for name, value in CONFIG.items() if name != "model_type"}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes | config))
    torch.manual_seed(seed)
    model = _auto_class(config).from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in weights(model):
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith("A_log"):  # At its usual size, a state would fade within a few tokens.
                tensor.copy_(noise - 3)
            elif name.endswith("router.scale"):  # At its usual size, the experts' scores would all but tie.
                tensor.copy_(noise + 6)
            else:
                tensor.copy_(noise * tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else tensor + 0.2 * noise)
    model.save_pretrained(folder)
    return model


def load_reference(folder, adapter=None, *, kind=None, **options):
    """The model in `folder` in float32, with the trainable PEFT adapter in the folder `adapter` if one is given."""
    kind = kind or _auto_class(transformers.AutoConfig.from_pretrained(folder))
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **options)
    if adapter is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", message=".*missing adapter keys")
            model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model.eval()


def write_peft_adapter(base, folder, *, seed=0, **config):
    """Have PEFT adapt a copy of `base`, move every trainable tensor off its start and save it. Returns the model."""
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config)).eval()
        with torch.no_grad():
            for tensor in model.parameters():
                if tensor.requires_grad:
                    tensor.add_(0.05 * torch.randn(tensor.shape))
        model.save_pretrained(folder)
    return model


def logits(model, token_ids):
    """NumPy logits [R, T, vocabulary] for token ids [R, T]."""
    with torch.no_grad():
        return model(input_ids=torch.tensor(np.asarray(token_ids)), use_cache=False).logits.numpy()


def summed_loss(model, sequences, first_labels=None):
    """Cross-entropy of the sequences run one at a time, each labelled from its index in `first_labels` (or 1) on."""
    total = 0
    for tokens, first in zip(sequences, first_labels or [1] * len(sequences), strict=True):
        ids = torch.tensor(np.asarray(tokens))
        scores = model(input_ids=ids[None], use_cache=False).logits[0]
        total = total + torch.nn.functional.cross_entropy(scores[first - 1 : -1], ids[first:], reduction="sum")
    return total


def trainable(model):
    """A PEFT model's trainable tensors, by their names in an adapter file."""
    private = r"\.modules_to_save\.default|(?<=lora_magnitude_vector)\.default\.weight|\.default"
    return {re.sub(private, "", name): tensor for name, tensor in model.named_parameters() if tensor.requires_grad}


def gradients(model, loss):
    """NumPy gradients of the torch scalar `loss`, by the names in an adapter file."""
    tensors = trainable(model)
    found = torch.autograd.grad(loss, list(tensors.values()), materialize_grads=True)
    return {name: gradient.numpy() for name, gradient in zip(tensors, found, strict=True)}


def assert_same_tensors(ours, theirs, tolerance=1e-4):
    """Two dictionaries hold the same arrays, each within `tolerance` of its own largest value."""
    assert sorted(ours) == sorted(theirs)
    for name, expected in theirs.items():
        peak = np.abs(expected).max()
        assert (peak > 0) != (".indexer." in name), name  # An indexer only chooses, and gets no gradient.
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=tolerance * peak, err_msg=name)


@quick_jit
@jax.value_and_grad
def loss_and_gradients(adapter, model, batch):
    return SFT()(model, adapter, batch, None).total


def forest(sequences, first_labels, length=112):
    """One row that holds each distinct prefix of the sequences once, in depth-first order."""
    prefixes = sorted({tuple(tokens[: i + 1]) for tokens in sequences for i in range(len(tokens))})
    ends = [1 + max(j for j, other in enumerate(prefixes) if other[: len(own)] == own) for own in prefixes]
    labels = [
        (prefixes.index(tuple(tokens[:i])), tokens[i])
        for tokens, first in zip(sequences, first_labels, strict=True)
        for i in range(first, len(tokens))
    ]

    def row(values, dtype=np.int32):
        return np.pad(np.array(values, dtype), (0, length - len(values)))[None]

    return Batch(
        **dict.fromkeys(Batch.__dataclass_fields__)
        | {
            "tokens": row([prefix[-1] for prefix in prefixes]),
            "positions": row([len(prefix) - 1 for prefix in prefixes]),
            "end": row([*ends, *range(len(ends) + 1, length + 1)]),
            "label_slot": row([slot for slot, _ in labels]),
            "label_token": row([token for _, token in labels]),
            "label_weight": row([1] * len(labels), np.float32),
            "label_sequence": row([n for n, first in enumerate(first_labels) for _ in sequences[n][first:]]),
            "sequence_id": np.arange(len(sequences))[None],
            "last_slot": np.array([[prefixes.index(tuple(tokens)) for tokens in sequences]]),
        }
    )
