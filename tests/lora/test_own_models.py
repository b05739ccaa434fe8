"""Adapters on a user's own NNX module or parameter pytree."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxlora as jl
from jaxlora.objectives import Loss
from tests.tiny import tiny_model, trained_adapter

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(32, 6)).astype(np.float32)


def filled(make):
    """The module that `make` builds, with NumPy's random numbers, which need no compiling."""
    random = np.random.default_rng(0)

    def draw(leaf):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.asarray(random.normal(0, 0.4, leaf.shape).astype(leaf.dtype))
        return jnp.zeros(leaf.shape, leaf.dtype)

    return jax.tree.map(draw, jax.eval_shape(make))


class Classifier(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(6, 16, rngs=rngs), nnx.Linear(16, 16, use_bias=False, rngs=rngs)])
        self.norm = nnx.LayerNorm(16, rngs=rngs)
        self.drop = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
        self.head = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, x, noisy=False):
        for layer in self.layers:
            x = jax.nn.tanh(layer(x))
        return self.head(self.drop(self.norm(x), deterministic=not noisy))


class Assorted(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(10, 6, rngs=rngs)
        self.table = nnx.Param(jnp.zeros((5, 6)))
        self.conv = nnx.Conv(6, 6, (3,), rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 6, 8, decode=False, rngs=rngs)
        self.blocks = jax.vmap(lambda key: nnx.Linear(6, 6, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 3))
        self.tied = nnx.Linear(6, 4, rngs=rngs)
        self.heat = nnx.Param(jnp.ones(()))

    def __call__(self, ids):
        x = self.attention(self.conv(self.embed(ids) + self.table[...]))
        x = jax.lax.scan(lambda x, block: (jnp.tanh(block(x)), None), x, self.blocks)[0]
        return self.tied(x) @ self.tied.kernel[...].T * self.heat[...]


@pytest.fixture(scope="module")
def net():
    return filled(Classifier)


@jax.jit
def adapted(model, adapter, x, key=None):
    return jl.with_adapter(model, adapter, key=key)(x)


def cross_entropy(model, adapter, batch, key):
    logits = jl.with_adapter(model, adapter, key=key)(batch["x"])
    return Loss(optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).sum(), len(logits))


def shapes(adapter):
    return {key.removeprefix("base_model.model."): tensor.shape for key, tensor in adapter.tensors().items()}


def test_a_new_adapter_is_named_by_path_and_changes_nothing(net):
    adapter = jl.init_adapter(net, jl.LoraConfig(r=2, target_modules=r"layers\..*", modules_to_save=["head"]))
    assert shapes(adapter) == {
        "layers.0.lora_A.weight": (2, 6),
        "layers.0.lora_B.weight": (16, 2),
        "layers.1.lora_A.weight": (2, 16),
        "layers.1.lora_B.weight": (16, 2),
        "head.weight": (2, 16),
        "head.bias": (2,),
    }
    np.testing.assert_allclose(adapted(net, adapter, X), jax.jit(Classifier.__call__)(net, X), atol=1e-6)


def test_merging_adds_the_scaled_product_and_leaves_the_original_alone(net):
    before = np.array(net.head.kernel[...])
    adapter = trained_adapter(net, r=2, lora_alpha=6)
    merged, tensors = jl.merge(net, adapter), adapter.tensors()
    a, b = (tensors[f"base_model.model.head.lora_{factor}.weight"].astype(np.float64) for factor in "AB")
    assert type(merged) is Classifier and type(merged.head) is nnx.Linear
    np.testing.assert_allclose(merged.head.kernel[...], before + 3 * (b @ a).T, atol=1e-6)
    np.testing.assert_array_equal(net.head.kernel[...], before)
    np.testing.assert_allclose(adapted(net, adapter, X), jax.jit(Classifier.__call__)(merged, X), atol=1e-5)


def test_linear_layers_form_no_full_size_gradient_and_the_base_gets_none():
    layer = filled(lambda: nnx.Linear(512, 512, rngs=nnx.Rngs(0)))
    adapter, x = trained_adapter(layer, r=2), np.ones((1, 512), np.float32)
    loss = lambda adapter, layer: (adapted(layer, adapter, x) ** 2).sum()  # noqa: E731
    assert jax.jit(jax.grad(loss)).lower(adapter, layer).compile().memory_analysis().temp_size_in_bytes < 512 * 512
    assert not any(leaf.any() for leaf in jax.device_get(jax.tree.leaves(jax.jit(jax.grad(loss, 1))(adapter, layer))))


def test_the_key_drives_lora_dropout_and_the_modules_own(net):
    one, other = jax.random.key(1), jax.random.key(2)
    adapter = trained_adapter(net, lora_dropout=0.5)
    np.testing.assert_array_equal(adapted(net, adapter, X, one), adapted(net, adapter, X, one))
    assert not np.allclose(adapted(net, adapter, X, one), adapted(net, adapter, X, other))
    plain = trained_adapter(net)
    noisy = jax.jit(lambda key: jl.with_adapter(net, plain, key=key)(X, noisy=True))
    assert not np.allclose(noisy(one), noisy(other))
    assert net.drop.rngs.count[...] == 0


def test_attention_convolutions_embeddings_stacks_and_a_kernel_read_directly(tmp_path):
    model, ids = filled(Assorted), np.arange(5)[None]
    linear = {
        key.partition(".lora")[0] for key in shapes(jl.init_adapter(model, jl.LoraConfig(target_modules="all-linear")))
    }
    attention = {f"attention.{name}" for name in ("query", "key", "value", "out")}
    assert linear == attention | {"0.blocks", "1.blocks", "2.blocks", "tied"}

    targets = ["embed", "table", "conv", "query", "out", "blocks", "tied"]
    adapter = trained_adapter(model, r=2, target_modules=targets, modules_to_save=["heat"])
    found = shapes(adapter)
    assert [found[f"{name}.lora_A.weight"] for name in ("conv", "attention.query", "attention.out")] == [
        (2, 18),
        (2, 6),
        (2, 8),
    ]
    jl.save_adapter(adapter, tmp_path)
    loaded = jl.load_adapter(tmp_path, model)
    expected = jax.jit(lambda: jl.merge(model, adapter)(ids))()
    output, gradients = jax.jit(
        lambda a: (adapted(model, a, ids), jax.grad(lambda a: adapted(model, a, ids).sum())(a))
    )(loaded)
    np.testing.assert_allclose(output, expected, atol=1e-5)
    assert all(gradient.any() for gradient in gradients.tensors().values())


def test_a_linen_pytree_keeps_its_structure_and_dtype():
    module = nn.Sequential([nn.Dense(8), nn.LayerNorm(), nn.MultiHeadAttention(2, qkv_features=4)])
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), filled(lambda: module.init(jax.random.key(0), X)))
    adapter = trained_adapter(params, r=2, target_modules=["layers_0", "query", "out"])
    found = shapes(adapter)
    assert [found[f"params.layers_2.{name}.lora_B.weight"] for name in ("query", "out")] == [(4, 2), (8, 2)]
    tuned = jax.jit(jl.with_adapter)(params, adapter)
    assert jax.tree.map(jax.typeof, tuned) == jax.tree.map(jax.typeof, params)
    same = jax.tree.map(np.array_equal, tuned, params)["params"]
    assert not same["layers_0"]["kernel"] and same["layers_0"]["bias"] and same["layers_2"]["key"]["kernel"]


def test_training_on_two_devices_learns_resumes_exactly_and_exports(net, tmp_path):
    data = {"x": X, "y": (X[:, 0] * X[:, 1] > 0).astype(np.int32)}
    lora = jl.LoraConfig(r=4, lora_dropout=0.05, target_modules=r"layers\..*", modules_to_save=["head"])
    config = jl.TrainConfig(steps=60, batch_size=16, learning_rate=3e-2, devices=2, progress=False)

    def train(**changes):
        own = dataclasses.replace(config, **changes)
        return jl.train(net, jl.init_adapter(net, lora), data, own, objective=cross_entropy)

    whole = train()
    assert whole.history[-1]["loss"] < whole.history[0]["loss"] / 2
    train(steps=25, out=tmp_path)
    assert train(out=tmp_path).step == 60
    jax.tree.map(
        np.testing.assert_array_equal, jl.load_adapter(tmp_path / "adapter", net).weights, whole.adapter.weights
    )


def test_a_loop_of_ones_own_learns_and_goes_on_from_a_saved_state(net, tmp_path):
    batch = {"x": X, "y": (X[:, 0] > 0).astype(np.int32)}
    adapter = jl.init_adapter(net, jl.LoraConfig(r=2, target_modules=["head"]))
    start = jl.init_state(net, adapter, jl.TrainConfig(learning_rate=1e-2), objective=cross_entropy)
    state, first = jl.train_step(net, start, batch)
    jl.save_state(state, tmp_path / "state")
    _, second = jl.train_step(net, jl.load_state(tmp_path / "state", start), batch)
    assert second.loss == jl.train_step(net, state, batch)[1].loss < first.loss


@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        ("a/model-name", {}, "this str holds none"),
        ({"scale": np.ones(3)}, {}, "holds none"),
        ({"encoder": X}, {"target_modules": ["encodr"]}, "Did you mean 'encoder'"),
        ({"encoder": X}, {}, "Set target_modules to some of encoder"),
        ({"a.b": X, "a": {"b": X}}, {"target_modules": ["b"]}, "Two arrays"),
        ({"encoder": X}, {"target_modules": ["encoder"], "task_type": "SEQ_CLS"}, "modules_to_save"),
    ],
)
def test_what_cannot_be_adapted_is_refused(model, config, message):
    with pytest.raises(jl.InputError, match=message):
        jl.init_adapter(model, jl.LoraConfig(**config))


def test_what_cannot_be_run_is_refused():
    adapter = jl.init_adapter({"w": X}, jl.LoraConfig(target_modules=["w"], lora_dropout=0.1))
    with pytest.raises(jl.InputError, match=r"lora_dropout .* these are not: w"):
        jl.with_adapter({"w": X}, adapter)
    with pytest.raises(jl.InputError, match="another base"):
        jl.with_adapter({"w": X.T}, adapter)
    with pytest.raises(jl.InputError, match="pass adapter= to forward"):
        jl.with_adapter(tiny_model(), adapter)
