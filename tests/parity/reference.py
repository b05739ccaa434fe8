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

from tests.tiny import CONFIG

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# For a program that runs once, on which optimising would take far longer than it saves.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

WINDOW = 5
# Each has what sets its family apart switched on.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 12},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


def write_reference(folder, model_type="llama", *, seed=0, **config):
    """Have transformers write a random model with non-trivial norms and biases, and return that model."""
    sizes = {name: value for name, value in CONFIG.items() if name != "model_type"}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes | config))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in model.parameters():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(noise * tensor.shape[1] ** -0.5 if tensor.ndim == 2 else tensor + 0.2 * noise)
    model.save_pretrained(folder)
    return model


def load_reference(folder, adapter=None, *, kind=transformers.AutoModelForCausalLM, **options):
    """The model in `folder` in float32, with the trainable PEFT adapter in the folder `adapter` if one is given."""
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
    found = torch.autograd.grad(loss, list(tensors.values()))
    return {name: gradient.numpy() for name, gradient in zip(tensors, found, strict=True)}


def assert_same_tensors(ours, theirs, tolerance=1e-4):
    """Two dictionaries hold the same arrays, each within `tolerance` of its own largest value."""
    assert sorted(ours) == sorted(theirs)
    for name, expected in theirs.items():
        peak = np.abs(expected).max()
        assert peak > 0, name
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=tolerance * peak, err_msg=name)
