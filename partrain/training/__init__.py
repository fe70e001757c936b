"""The training pipeline, from options to checkpoint, and inference with a trained model."""
