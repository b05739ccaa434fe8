"""What `plan` finds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxlora.device_memory import spelt_size
from jaxlora.display import Summarised


@dataclasses.dataclass(frozen=True, repr=False)
class RunPlan(Summarised):
    """What `train` would do, and whether it fits. Sizes are in bytes on one device."""

    fits: bool
    device_bytes: int  # The weights, the optimiser's state, and the working memory of a step or of generating.
    available_bytes: int | None
    weight_bytes: int
    device: str
    devices: int
    sharded: bool
    dtype: str
    remat: str
    attention: str
    rows_per_device: int
    row_lengths: list[int]  # One program is compiled for each.
    filled: float  # The share of slots that hold a token.
    advice: str | None  # What to change, if it does not fit or leaves the devices mostly empty.
    hlo: str | None  # The compiled micro-batch step, unless the compiler itself ran out of memory.
    host_bytes: int = 0  # With remat="offload", what the host keeps for each device.

    def to_dict(self) -> dict[str, Any]:
        """All but `hlo`, as JSON values."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "hlo"}

    def _summary(self) -> Mapping[str, object]:
        available = "" if self.available_bytes is None else f" of {spelt_size(self.available_bytes)}"
        return {
            "fits": "yes" if self.fits else "no",
            "devices": f"{self.devices} x {self.device}" + (", with the base sharded" if self.sharded else ""),
            "memory": f"{spelt_size(self.device_bytes)}{available} on each device",
            **({"host memory": f"{spelt_size(self.host_bytes)} for each device"} if self.host_bytes else {}),
            "weights": f"{spelt_size(self.weight_bytes)}, computing in {self.dtype}",
            "remat": self.remat,
            "attention": self.attention,
            "rows": f"{self.rows_per_device} at a time, of {' or '.join(map(str, self.row_lengths))} slots",
            "filled": f"{self.filled:.0%} of slots hold a token",
            **({"advice": self.advice} if self.advice else {}),
        }

    def text(self) -> str:
        """A line for each finding."""
        return "\n".join(f"{name}: {value}" for name, value in self._summary().items())
