"""Training several adapters at once, and ranking them."""
