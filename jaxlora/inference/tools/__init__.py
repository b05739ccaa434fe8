"""Tools and environments: describing them to a model, reading its calls, running them, and writing what comes back."""
