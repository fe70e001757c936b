"""Reads and writes the models of the timm library, as config.json and model.safetensors, without importing it."""
