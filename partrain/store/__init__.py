"""The run directory: checkpoints, metrics, the live status, and ONNX export."""
