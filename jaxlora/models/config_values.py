"""Checked access to the values of config.json."""

from typing import Any

from jaxlora.errors import InputError, check_choice, check_number
from jaxlora.models.layers import Norm
from jaxlora.models.layers.mlp import ACTIVATIONS


class ConfigValues(dict[str, Any]):
    """Each method checks what it reads, and an error names the key."""

    def size(self, key: str, least: int = 1, most: int | None = None) -> int:
        check_number(key, self.get(key), whole=True, least=least, most=most)
        return self[key]

    def positive(self, key: str) -> float:
        check_number(key, self.get(key), above=0)
        return self[key]

    def softcap(self, key: str) -> float | None:
        return self.positive(key) if self.get(key) else None

    def switch(self, key: str) -> bool:
        check_choice(key, self.get(key, False), (False, True))
        return bool(self.get(key))

    def only(self, key: str, implemented: Any) -> None:
        """Refuse any other value for a key, if it is there."""
        if self.get(key) not in (None, implemented):
            raise InputError(f"{key} is {self[key]!r}, and jaxlora implements this family only with {implemented!r}.")

    def activation(self, key: str = "hidden_act") -> str:
        check_choice(key, self.get(key), ACTIVATIONS)
        return self[key]

    def layer_numbers(self, key: str) -> list[int]:
        numbers = self.get(key) or []
        if not isinstance(numbers, list) or not all(type(number) is int for number in numbers):
            raise InputError(f"{key} is {numbers!r}; it must be a list of whole numbers.")
        return numbers

    def norm(self, key: str = "rms_norm_eps", **options: Any) -> Norm:
        check_number(key, self.get(key), least=0)
        return Norm(self[key], **options)
