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
