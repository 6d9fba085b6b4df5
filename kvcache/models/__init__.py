"""From a model's description to its layers, and from layers to bytes. Nothing is allocated."""
