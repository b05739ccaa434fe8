"""What images add to a pass of the decoder: embeddings, features for its first layers, and two-way attention."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlora.batch import Images
from jaxlora.errors import InputError
from jaxlora.models.model import Model
from jaxlora.models.vision import encode_images

NO_WINDOW = np.iinfo(np.int32).max


class ImageInputs(NamedTuple):
    is_image: jax.Array  # [R x T, 1]
    features: jax.Array  # [depth, R x T, hidden]: the embeddings, and then what is added after each early layer.
    last_slots: jax.Array  # As `Images.reach`.
    two_way: str

    @classmethod
    def of(
        cls, model: Model, bound: Any, tokens: jax.Array, images: Images, dropout: float, key: jax.Array | None
    ) -> "ImageInputs":
        is_image, features = tokens < 0, images.features
        if images.patches is not None:

            def of_row(inputs: Any) -> jax.Array:
                number, patches, is_own = inputs
                own_key = None if key is None else jax.random.fold_in(key, number)
                return encode_images(model, bound, patches, dropout=dropout, key=own_key)[jnp.cumsum(is_own) - 1]

            features = jax.lax.map(of_row, (jnp.arange(len(tokens)), images.patches, is_image))
        elif features is None or any(site.name in bound for site in model.tower_sites) != images.is_adapted:
            raise InputError(
                "This batch lacks the pixels of its images. A trainer adds them only if its own adapter changes the "
                "vision tower. For other uses, take batches from jaxlora.batches."
            )
        features = jnp.reshape(features, (tokens.size, -1, model.config.hidden_size)).swapaxes(0, 1)
        return cls(is_image.reshape(-1, 1), features, jnp.asarray(images.reach), model.config.tower.two_way)

    def embedded(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.is_image, self.features[0].astype(x.dtype), x)

    def after_layer(self, number: Any, x: jax.Array) -> jax.Array:
        if (depth := len(self.features)) == 1:
            return x
        added = self.features[jnp.minimum(number + 1, depth - 1)].astype(x.dtype)
        return x + jnp.where(self.is_image & (number + 1 < depth), added, 0)

    def reach(self, window: Any) -> jax.Array | None:
        """`Mask.reach` in a layer with this window."""
        if self.two_way == "sliding" and window is not None:
            return jnp.where(window < NO_WINDOW, self.last_slots, jnp.arange(self.last_slots.shape[1]))
        return self.last_slots if self.two_way == "all" else None
