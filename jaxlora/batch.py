"""The packed rows that the data loader makes and that objectives read."""

import dataclasses

import jax
import numpy as np
from flax import struct

Array = jax.Array | np.ndarray


@struct.dataclass
class Batch:
    """R rows of T slots, with room in each for L labels, S sequences and P pairs.

    A row is a forest. Sequences that start with the same tokens hold those tokens once, and slots are in depth-first
    order, so slot `i` attends to slot `j` exactly when `j <= i < end[j]`. A padding slot holds token 0 at position 0
    and sees only itself. Labels, sequences and pairs fill their lists from the front; unused entries are 0, or -1
    where stated. No row holds more than S sequences, and every index counts within its own row. For KTO and
    classification, each sequence is a pair with itself, whose `margin` is its label.

    Args:
        row: [R] int32, each row's number within its update, or -1 for a row that only fills out the shape.
        tokens: [R, T] int32, the token in each slot.
        positions: [R, T] int32, each token's place in its own sequence.
        end: [R, T] int32, one past the last slot that sees this one.
        label_slot: [R, L] int32, the slot whose output predicts each label. Several labels may share one.
        label_token: [R, L] int32, the token to predict.
        label_weight: [R, L] float32, each label's weight in the loss.
        label_sequence: [R, L] int32, the sequence that each label belongs to.
        sequence_id: [R, S] int32, each sequence's number in its data set, or -1.
        last_slot: [R, S] int32, the slot of each sequence's last real token.
        reference: [R, S] float32, the summed log-probability of each sequence's labels under the reference policy.
        chosen: [R, P] int32, the preferred sequence of each pair.
        rejected: [R, P] int32, the other sequence of each pair.
        margin: [R, P] float32, the margin that the data gives each pair.
        pair_weight: [R, P] float32, each pair's weight in the loss.

    Example:
        >>> batch = jl.data.Loader(data, batch_size=8).update(0).batches[0]
        >>> rows, slots = batch.tokens.shape
    """

    row: Array  # [R] int32: the row's number within its update, or -1 for a row that only fills out the shape
    tokens: Array  # [R, T] int32
    positions: Array  # [R, T] int32: the token's place in its own sequence
    end: Array  # [R, T] int32: one past the last slot that sees this one

    label_slot: Array  # [R, L] int32: the slot whose output predicts the label; several labels may share one
    label_token: Array  # [R, L] int32
    label_weight: Array  # [R, L] float32
    label_sequence: Array  # [R, L] int32

    sequence_id: Array  # [R, S] int32: the sequence's number in its data set, or -1
    last_slot: Array  # [R, S] int32: the sequence's last real token
    reference: Array  # [R, S] float32: the labels' summed log-probability under the reference policy

    chosen: Array  # [R, P] int32: the preferred sequence
    rejected: Array  # [R, P] int32
    margin: Array  # [R, P] float32
    pair_weight: Array  # [R, P] float32


@dataclasses.dataclass(frozen=True)
class Layout:
    """How an update's examples are cut into micro-batches. It changes speed, memory and rounding, but not the loss.

    A micro-batch has `devices * rows_per_device` rows of one length; device `d` takes the `d`-th block of them.

    Args:
        row_length: The tokens in a usual row. Shorter rows take what is left over; an example that needs more gets
            more.
        rows_per_device: The number of rows that each device takes at once.
        devices: The number of devices that share a micro-batch.
        fixed_rows: Cut the same rows, in the same order, for any number of devices.
        share_prefixes: Hold only once the tokens that sequences in a row start with in common.
        max_shapes: 1 or 2 allows only that many usual row lengths, for devices on which compiling is slow. None allows
            up to four.

    Example:
        >>> updates = jl.batches(data, layout=jl.Layout(row_length=1024, rows_per_device=2))
    """

    row_length: int = 512  # The usual row. Shorter ones take what is left over; an example that needs more gets more.
    rows_per_device: int = 1
    devices: int = 1
    fixed_rows: bool = False  # Cut the same rows, in the same order, for any number of devices.
    share_prefixes: bool = True
    max_shapes: int | None = None  # 1 or 2: so few usual row lengths, for devices on which compiling is slow.
