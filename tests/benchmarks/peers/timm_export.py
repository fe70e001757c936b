"""Exports a timm model with PyTorch's ONNX exporter: timm_export MODEL_DIRECTORY OUTPUT_TEMPLATE BATCH_SIZE...

Each file has a static shape, which runtimes optimize best. OUTPUT_TEMPLATE contains the field {batch_size}.
"""

import sys

import timm
import torch

if __name__ == "__main__":
    model_directory, output_template, *batch_sizes = sys.argv[1:]
    model = timm.create_model(f"local-dir:{model_directory}", pretrained=True).eval()
    for batch_size in map(int, batch_sizes):
        torch.onnx.export(model, (torch.zeros(batch_size, 3, 224, 224),), output_template.format(batch_size=batch_size))
