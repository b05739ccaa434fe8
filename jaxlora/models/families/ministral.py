"""Ministral: the name that transformers gives a Mistral whose config has `layer_types`."""

from jaxlora.models.families import mistral

FAMILY = mistral.FAMILY
