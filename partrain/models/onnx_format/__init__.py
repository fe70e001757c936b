"""Imports convolutional classifiers from ONNX files. It requires the optional onnx package."""
