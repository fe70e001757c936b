"""Compiles a model for this processor, and runs it on worker processes."""
