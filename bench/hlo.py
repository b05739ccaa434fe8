"""Reading a program that XLA compiled for a GPU: its kernels, how often each runs, and the bytes that each moves.

A kernel is taken to read its inputs and write its outputs once, with no cache. A slice reads only its part, and an
update in place writes only its part. These are counts, and not timings.
"""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_ARRAY = re.compile(r"\b(pred|bf16|[usf]\d+)\[([\d,]*)\]")
_COMPUTATION = re.compile(r"^(?:(ENTRY) )?%([\w.-]+) \(.*\{\n((?:  .*\n)+)", re.MULTILINE)
_OPERATION = re.compile(r"  (ROOT )?%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(,.*)?$")
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency")
_PARTIAL_READS = ("slice", "dynamic-slice", "gather")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        return self.size * (1 if self.dtype == "pred" else int(self.dtype.lstrip("busf")) / 8)


@dataclasses.dataclass(eq=False, repr=False)
class Op:
    name: str
    code: str
    results: list[Array]
    operands: list["Op"]
    attributes: str
    is_root: bool
    users: list["Op"] = dataclasses.field(default_factory=list)

    def attribute(self, name: str) -> str:
        found = re.search(rf'\b{name}=(?:%([\w.-]+)|"([^"]*)")', self.attributes)
        return (found[1] or found[2] or "") if found else ""

    @property
    def bytes(self) -> float:
        return sum(array.bytes for array in self.results)


class Kernel(NamedTuple):
    op: Op
    inner: list[Op]  # What is fused into it, or itself alone.
    times: int
    bytes: float  # Over all its launches.
    scratch: float  # The part of those that is a cuBLAS workspace, which a call is given but need not touch.

    @property
    def is_async_copy(self) -> bool:
        return self.op.code == "fusion-start"

    @property
    def scope(self) -> str:
        return next(filter(None, (op.attribute("op_name") for op in [self.op, *self.inner[::-1]])), "")

    def calls(self, target: str) -> list[Op]:
        """Its calls to library functions whose names match `target`."""
        return [op for op in self.inner if re.search(target, op.attribute("custom_call_target"))]


def parse(text: str) -> dict[str, list[Op]]:
    program = {}
    for entry, title, body in _COMPUTATION.findall(text):
        ops: dict[str, Op] = {}
        for found in filter(None, map(_OPERATION.match, body.splitlines())):
            root, name, result, code, operands, attributes = found.groups()
            arrays = [Array(kind, tuple(map(int, re.findall(r"\d+", dims)))) for kind, dims in _ARRAY.findall(result)]
            inputs = [ops[each] for each in re.findall(r"%([\w.-]+)", operands) if each in ops]
            ops[name] = Op(name, code, arrays, inputs, attributes or "", bool(root))
            for each in dict.fromkeys(inputs):
                each.users.append(ops[name])
        program[entry or title] = list(ops.values())
    return program


class Counts(NamedTuple):
    kernels: list[Kernel]
    waits: int  # How often the host must ask the card whether a loop goes on.

    @property
    def launches(self) -> int:
        return sum(each.times for each in self.kernels)

    @property
    def bytes(self) -> float:
        """All that is moved, less cuBLAS's workspace."""
        return sum(each.bytes - each.scratch for each in self.kernels)


def count(text: str, trips: Mapping[str, float]) -> Counts:
    """Every kernel that the program launches. `trips` has the mean length of each data-dependent loop, by scope."""
    program, waits = parse(text), []

    def visit(computation: str, times: int) -> Iterator[Kernel]:
        for op in program[computation]:
            if op.code == "while":
                if "known_trip_count" not in op.attributes:
                    waits.append(times * (_trips(op, trips) + 1))
                    yield from visit(op.attribute("condition"), waits[-1])
                yield from visit(op.attribute("body"), times * _trips(op, trips))
            elif op.code == "call":
                yield from visit(op.attribute("to_apply"), times)
            elif op.code == "conditional":
                raise ValueError(f"{op.name} is a conditional, whose cost depends on the data.")
            elif op.code not in _FREE and not op.code.endswith("-done"):
                inner = program.get(op.attribute("calls"), [op])
                moved = op.bytes + sum(each.bytes for each in op.operands) if inner == [op] else _fused_bytes(inner)
                scratch = sum(each.results[-1].bytes for each in inner if "__cublas" in each.attributes)
                yield Kernel(op, inner, times, times * moved, times * scratch)

    return Counts(list(visit("ENTRY", 1)), sum(waits))


def kernels(text: str, trips: Mapping[str, float]) -> list[Kernel]:
    return count(text, trips).kernels


def _trips(loop: Op, trips: Mapping[str, float]) -> int:
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
        return int(known[1])
    scope = loop.attribute("op_name").removesuffix("/while").rpartition("/")[2]
    return next(count for name, count in trips.items() if name in scope)


def _fused_bytes(body: list[Op]) -> float:
    return sum(_read(op) for op in body if op.code == "parameter") + sum(_written(op) for op in body if op.is_root)


def _read(op: Op) -> float:
    def by(user: Op) -> float:
        if user.code == "bitcast":
            return _read(user)
        if user.operands[0] is op and user.code in (*_PARTIAL_READS, "dynamic-update-slice", "scatter"):
            return user.bytes if user.code in _PARTIAL_READS else 0
        return math.inf

    return min(op.bytes, sum(map(by, op.users)))


def _written(op: Op) -> float:
    if op.code in ("tuple", "bitcast"):
        return sum(map(_written, op.operands))
    if op.code == "scatter":
        return op.operands[2].bytes
    return op.operands[1].bytes if op.code == "dynamic-update-slice" else op.bytes


def product_flops(found: list[Kernel]) -> float:
    """The arithmetic of cuBLAS's products: a multiplication and an addition for each term of each result."""

    def terms(call: Op) -> int:
        axes = re.findall(r'"lhs_contracting_dimensions":(\[.*?\])', call.attributes)[0]
        return math.prod(call.operands[0].results[0].shape[int(axis)] for axis in json.loads(axes))

    calls = ((kernel, call) for kernel in found for call in kernel.calls("cublas.*(matmul|gemm)"))
    return sum(2 * kernel.times * call.results[0].size * terms(call) for kernel, call in calls)


class Gather(NamedTuple):
    result: Array
    is_async: bool  # Whether other kernels may run while it does.
    is_in_loop: bool


def gathers(text: str) -> list[Gather]:
    return [
        Gather(op.results[-1], op.code == "all-gather-start" and '"is_sync":true' not in op.attributes, name != "ENTRY")
        for name, ops in parse(text).items()
        for op in ops
        if op.code in ("all-gather", "all-gather-start")
    ]
