"""A frozen matrix whose rows are divided among devices, and the ways to compute with it.

In training, each device has examples of its own and the whole step runs inside `shard_map`, so a matrix is gathered for
each product. Anywhere else, as in generation, all devices have the same inputs. There each multiplies by its own rows,
and only the results are gathered.

Training gathers a layer's matrices in both passes, and a GPU gathers the next layer while this one computes. Quantised
matrices are sent in their quantised form. Norms and biases are whole on every device. Scoring, `forward` and
`train_step` work as generation does, and all of them gather the weights of experts that cannot be split evenly among
the devices.

In loading, a host reads only its own devices' rows, and quantises one layer at a time. Merging and saving gather one
matrix at a time. The merged model is sharded too, and the host holds one file at a time: 4 GB, or one tensor if that is
larger. `jaxlora merge --shard` holds the base in float32, and merges each matrix as it writes.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxlora.kernels import Kernels
from jaxlora.kernels.weights import Compact, Reader, Weight, as_matrices, dense, stored_pieces, take_layers, take_rows
from jaxlora.parallel.axis import AXIS
from jaxlora.storage.stored_names import stored_as

_WHOLE = PartitionSpec()


@stored_as(shards="shards")
@struct.dataclass
class Sharded(Compact):
    """Stands for an array [..., rows, columns]."""

    # Every array in it has its rows padded with zeros to a multiple of the devices, and split among them.
    shards: Weight
    rows: int = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.shards.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.shards.shape[:-2], self.rows, self.shards.shape[-1])

    def gather(self) -> Weight:
        """The whole weight on every device, in as few bits as it is held in."""
        if not is_mapped():
            return _gather_everywhere(self)
        return jax.tree.map(lambda x: _all_gather(x, x.ndim - 2)[..., : self.rows, :], self.shards)

    def expand(self) -> jax.Array:
        return dense(self.gather(), jnp.float32)

    def stored_pieces(self, read: Reader) -> Iterator[np.ndarray]:
        def gathered(array: jax.Array) -> Iterator[np.ndarray]:
            own = Sharded(array, self.rows, self.mesh)
            for matrix in (own.at_layer(layer) for layer in range(len(array))) if array.ndim == 3 else [own]:
                yield from read(np.asarray(matrix.gather()))

        return stored_pieces(self.shards, gathered)

    def linear(self, kernels: Kernels, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        """x [..., columns] through the matrix."""
        if is_mapped():
            return kernels.linear(x, self.gather(), out_dtype)

        def own_outputs(own: Sharded, x: jax.Array) -> jax.Array:
            return _all_gather(kernels.linear(x, own.shards, out_dtype), x.ndim - 1)[..., : self.rows]

        return on_shards(own_outputs, self, x)

    def tiled_linear(
        self,
        kernels: Kernels,
        x: jax.Array,
        layer: Any,
        experts: jax.Array,
        used: Any,
        count: int,
        out_dtype: Any = None,
    ) -> jax.Array:
        """The first `used` tiles of x, each through one of a layer's `count` experts, whose rows this stack holds.

        All devices have the same x. Where each has its own, the caller gathers the layer instead.
        """
        outputs, each = self.rows // count, count // self.mesh.size
        if count % self.mesh.size:
            matrices = as_matrices(self.at_layer(layer).gather(), outputs)
            return kernels.tiled_linear(x, matrices, experts, (0, used), out_dtype)

        def own_experts(own: Sharded, x: jax.Array, layer: jax.Array, experts: jax.Array, used: jax.Array) -> Any:
            numbers = jnp.arange(len(experts))
            is_own = (experts // each == jax.lax.axis_index(AXIS)) & (numbers < used)
            span = jnp.argmax(is_own), jnp.where(is_own, numbers + 1, 0).max()
            y = kernels.tiled_linear(
                x, as_matrices(own.shards, outputs), layer * each + experts % each, span, out_dtype
            )
            return jax.lax.psum(jnp.where(is_own[:, None, None], y, 0), AXIS)

        return on_shards(own_experts, self, x, layer, experts, used)

    def take_rows(self, ids: jax.Array) -> jax.Array:
        """Rows of a table. Each device looks up the ids that fall in its rows, and the rest add zeros."""

        def own_rows(own: Sharded, ids: jax.Array) -> jax.Array:
            count = own.shards.shape[0]
            places = ids - jax.lax.axis_index(AXIS) * count
            return jnp.where(((places >= 0) & (places < count))[..., None], take_rows(own.shards, places), 0)

        if is_mapped():
            found = jax.lax.psum_scatter(own_rows(self, jax.lax.all_gather(ids, AXIS)), AXIS)
        else:
            found = on_shards(lambda own, ids: jax.lax.psum(own_rows(own, ids), AXIS), self, ids)
        return jnp.where(((ids >= 0) & (ids < self.rows))[..., None], found, np.nan)

    def transformed(self, change: Callable[[Weight, Any], jax.Array], extras: Any, rows: int) -> "Sharded":
        """`change(matrix, extras)` of each layer in turn, which has so many `rows`, sharded again.

        In a stack, `extras` has an axis of layers.
        """
        count = -(-rows // self.mesh.size)

        def one(layer: tuple[Sharded, Any]) -> jax.Array:
            padded = jnp.pad(change(layer[0].gather(), layer[1]), ((0, count * self.mesh.size - rows), (0, 0)))
            return jax.lax.dynamic_slice_in_dim(padded, jax.lax.axis_index(AXIS) * count, count)

        def each(own: Sharded, extras: Any) -> jax.Array:
            if len(self.shape) == 2:
                return one((own, extras))
            return jax.lax.map(lambda n: one(take_layers((own, extras), n)), jnp.arange(self.shape[0]))

        return Sharded(on_shards(each, self, extras, out_specs=_by_rows(len(self.shape))), rows, self.mesh)


def is_mapped() -> bool:
    """Whether the caller runs inside `shard_map`, where each device has examples of its own."""
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes


def _all_gather(x: jax.Array, axis: int) -> jax.Array:
    return jax.lax.all_gather(x, AXIS, axis=axis, tiled=True)


def _by_rows(ndim: int) -> PartitionSpec:
    return PartitionSpec(*[None] * (ndim - 2), AXIS)


def specs(tree: Any) -> Any:
    """How `shard_map` should hand out a pytree: its sharded weights by rows, and the rest whole."""

    def of(node: Any) -> Any:
        return jax.tree.map(lambda x: _by_rows(len(x.shape)), node) if isinstance(node, Sharded) else _WHOLE

    return jax.tree.map(of, tree, is_leaf=lambda node: isinstance(node, Sharded))


def on_shards(function: Callable[..., Any], weight: Sharded, *whole: Any, out_specs: Any = _WHOLE) -> Any:
    """Run `function` on every device, with that device's part of `weight`."""
    in_specs = (specs(weight), *[_WHOLE] * len(whole))
    return jax.shard_map(function, mesh=weight.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)(
        weight, *whole
    )


_gather_everywhere = jax.jit(functools.partial(on_shards, Sharded.gather))


def gathered(weight: Weight) -> Weight:
    return weight.gather() if isinstance(weight, Sharded) else weight


def outline_sharded(weight: Any, mesh: Mesh) -> Any:
    """The outline of a weight [..., rows, columns] once it is divided over `mesh`."""
    rows = weight.shape[-2]

    def padded(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (*x.shape[:-2], -(-rows // mesh.size) * mesh.size, x.shape[-1])
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=NamedSharding(mesh, _by_rows(len(shape))))

    return Sharded(jax.tree.map(padded, weight), rows, mesh)


def assemble(make: Callable[[slice], Weight], rows: int, mesh: Mesh) -> Sharded:
    """A sharded weight from `make(rows)`, which gives those on the default device, with zeros past the last row."""
    count, parts = -(-rows // mesh.size), []
    for rank, device in enumerate(mesh.devices.flat):
        if device.process_index == jax.process_index():
            with jax.default_device(device):
                parts.append(make(slice(rank * count, (rank + 1) * count)))

    def join(*arrays: jax.Array) -> jax.Array:
        shape = (*arrays[0].shape[:-2], count * mesh.size, arrays[0].shape[-1])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _by_rows(len(shape))), list(arrays))

    return Sharded(jax.tree.map(join, *parts), rows, mesh)


def on_every_device(array: np.ndarray, mesh: Mesh) -> jax.Array:
    """A small weight, such as a norm's, which every process has read for itself."""
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, _WHOLE), array.__getitem__)
