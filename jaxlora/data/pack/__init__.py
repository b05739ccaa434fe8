"""From tokens to packed rows."""
