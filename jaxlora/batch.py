"""The packed rows that the data loader makes and that objectives read."""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import struct

from jaxlora.errors import InputError

Array = jax.Array | np.ndarray

_BATCHES: "weakref.WeakValueDictionary[int, Batch]" = weakref.WeakValueDictionary()  # All that exist, by their id.


@struct.dataclass
class Patches:
    """The pixels of N image tokens: tile after tile, each tile row by row, and padding last."""

    pixels: Array  # [N, side, side, 3] float32, as the tower takes them
    place: Array  # [N, 2] int32: the token's row and column in its tile
    grid: Array  # [N, 2] int32: that tile's rows and columns of tokens, or 0 in padding

    @classmethod
    def of(cls, tiles: Sequence[np.ndarray], side: int, size: int | None = None) -> "Patches":
        """Tiles [height, width, 3], cut into squares of `side` pixels and padded to `size` tokens."""
        size = sum(tile.size for tile in tiles) // (3 * side**2) if size is None else size
        pixels, (place, grid) = np.zeros((size, side, side, 3), np.float32), np.zeros((2, size, 2), np.int32)
        used = 0
        for tile in tiles:
            rows, columns = tile.shape[0] // side, tile.shape[1] // side
            own = slice(used, used := used + rows * columns)
            pixels[own] = tile.reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
            place[own], grid[own] = list(np.ndindex(rows, columns)), (rows, columns)
        return cls(pixels, place, grid)


@struct.dataclass
class Images:
    """What the decoder needs for rows in which a negative token id stands for a part of an image.

    A frozen tower's results come as `features`. Otherwise the decoder runs the tower on `patches`.
    """

    positions: Array  # [R, T, 3] int32: each slot's time, row and column, for RoPE on three axes
    reach: Array  # [R, T] int32: the last slot of each slot's tile, or else that slot itself
    features: Array | None = None  # [R, T, width]
    patches: Patches | None = None  # With a first axis of rows, and a row's image slots in order.
    is_adapted: bool = struct.field(default=False, pytree_node=False)  # Whether an adapter's tower made `features`.


@struct.dataclass
class Batch:
    """R rows of T slots, with room in each for L labels, S sequences and P pairs.

    A row is a forest. Sequences that start with the same tokens hold those tokens once, and slots are in depth-first
    order, so slot `i` attends to slot `j` exactly when `j <= i < end[j]`. A padding slot holds token 0 at position 0
    and sees only itself. Labels, sequences and pairs fill their lists from the front; unused entries are 0, or -1
    where stated. No row holds more than S sequences, and every index counts within its own row.

    Args:
        row: [R] int32, each row's number within its update, or -1 for a row that only fills out the shape.
        tokens: [R, T] int32, the token in each slot. A slot of an image holds that image's own negative id.
        positions: [R, T] int32, each token's place in its own sequence.
        end: [R, T] int32, one past the last slot that sees this one.
        label_slot: [R, L] int32, the slot whose output predicts each label. Several labels may share one.
        label_token: [R, L] int32, the token to predict.
        label_weight: [R, L] float32, each label's weight in the loss.
        label_sequence: [R, L] int32, the sequence that each label belongs to.
        sequence_id: [R, S] int32, each sequence's number in its data set, or -1.
        last_slot: [R, S] int32, the slot of each sequence's last real token.
        reference: [R, S] float32, the summed log-probability of each sequence's labels under the reference policy.
            It is None unless the objective sets `needs_reference`, or `batches` was given the values.
        chosen: [R, P] int32, the preferred sequence of each pair.
        rejected: [R, P] int32, the other sequence of each pair.
        margin: [R, P] float32, the margin that the data gives each pair.
        pair_weight: [R, P] float32, each pair's weight in the loss.
        extras: Further float32 arrays by name, each [R, S] or [R, L]: those of `load_data(extras=...)` and of
            `Update.with_extras`, "desirable" (1 or 0) for KTO, and "label" (the class's number) for a classifier.
        images: What the model needs to read the images of the rows. It is None for data without any.

    Example:
        >>> batch = jl.data.Loader(data, batch_size=8).update(0).batches[0]
        >>> rows, slots = batch.tokens.shape
    """

    row: Array
    tokens: Array
    positions: Array
    end: Array

    label_slot: Array
    label_token: Array
    label_weight: Array
    label_sequence: Array

    sequence_id: Array
    last_slot: Array
    reference: Array | None

    chosen: Array
    rejected: Array
    margin: Array
    pair_weight: Array

    extras: Mapping[str, Array] = struct.field(default_factory=dict)
    images: Images | None = None

    def __post_init__(self) -> None:
        _BATCHES[id(self)] = self


def _may_be_tokens_of(batch: Batch, token_ids: Any) -> bool:
    """Whether `token_ids` are a packed batch's rows, perhaps without their last slot. Traced ones go by their width."""
    tokens, shape = batch.tokens, getattr(token_ids, "shape", ())
    if getattr(tokens, "ndim", 0) != 2 or not shape or shape[-1] not in (tokens.shape[1], tokens.shape[1] - 1):
        return False
    if isinstance(tokens, jax.core.Tracer):  # A traceback can keep a batch alive after its trace has ended.
        return isinstance(token_ids, jax.core.Tracer) and tokens._trace.is_valid() and batch.sequence_id.shape[1] > 1
    if isinstance(token_ids, jax.core.Tracer):
        return False
    if not (isinstance(tokens, np.ndarray) or (isinstance(tokens, jax.Array) and len(tokens.devices()) == 1)):
        return False
    is_same = np.array_equal(np.asarray(tokens)[:, : shape[-1]], token_ids)
    return is_same and bool((np.asarray(batch.sequence_id)[:, 1:] >= 0).any())


def refuse_packed_tokens(token_ids: Any) -> None:
    """Without the rest of its batch, a row would be read as one sequence, and its examples would see each other."""
    if any(batch and _may_be_tokens_of(batch, token_ids) for batch in [each() for each in _BATCHES.valuerefs()]):
        raise InputError(
            "These token ids come from a packed Batch, whose rows hold several examples. Give forward the batch "
            "itself, and read each label's logits at batch.label_slot. For a loss, objectives.label_logprobs(model, "
            "adapter, batch, key) is simpler and faster."
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """How an update's examples are cut into micro-batches. It changes speed, memory and rounding, but not the loss.

    A micro-batch has `devices * rows_per_device` rows of one length; device `d` takes the `d`-th block of them.

    The usual lengths are chosen by packing a sample. Each row holds its own copy of a shared prompt, so a long one
    raises `row_length` by up to four times. If over a tenth of the examples still do not fit, it may double again.

    Args:
        row_length: The tokens in a usual row. Shorter rows take what is left over; an example that needs more gets
            more.
        rows_per_device: The number of rows that each device takes at once.
        devices: The number of devices that share a micro-batch.
        fixed_rows: Cut the same rows, in the same order, for any number of devices.
        share_prefixes: Hold only once the tokens that sequences in a row start with in common.
        max_shapes: 1 or 2 allows only that many usual row lengths, for devices on which compiling is slow. None allows
            up to four. A single one of up to 512 grows to take the longest example, if that is at most half as long
            again.

    Example:
        >>> updates = jl.batches(data, layout=jl.Layout(row_length=1024, rows_per_device=2))
    """

    row_length: int = 512
    rows_per_device: int = 1
    devices: int = 1
    fixed_rows: bool = False
    share_prefixes: bool = True
    max_shapes: int | None = None
