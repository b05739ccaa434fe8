"""Images: reading them, preparing them as a model's processor does, and naming them in token ids."""
