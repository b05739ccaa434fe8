"""OLMo 3: an OLMo 2 with a window on three layers of four. Only the others have a scaled RoPE."""

from jaxlora.models.config import ModelConfig
from jaxlora.models.families import olmo2
from jaxlora.models.families.values import Family, Values

_THETA = 500000.0


def read(values: Values) -> ModelConfig:
    windows = values.windows(values.layer_types(lambda layer: layer % 4 == 3))
    return values.decoder(olmo2.block(values), windows=windows, **values.ropes_by_type(_THETA))


FAMILY = Family(olmo2.DEFAULTS | {"rope_theta": _THETA, "sliding_window": 4096}, read)
