"""Optimized stand-alone PyTorch scripts, timed as whole processes.

train JOB DATA [MODEL]    DATA is a directory of gzipped IDX files or an .npz; prints the test accuracy, if any
predict JOB MODEL IMAGE
"""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import torch

from tests.benchmarks.peers import torch_network


def read_idx(directory, split):
    """Return the images (sample, 1, 28, 28) and labels of the MNIST `split` ("train" or "t10k") in `directory`."""
    images = np.frombuffer(
        gzip.decompress((directory / f"{split}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(
        gzip.decompress((directory / f"{split}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8
    )
    return images.reshape(-1, 1, 28, 28), labels


def train_model(job, data_path, model_path=None):
    """Train `job` on `data_path`, print the test accuracy as JSON, and save the weights to `model_path` if given."""
    images, labels = map(
        torch.tensor, read_idx(data_path, "train") if data_path.is_dir() else np.load(data_path).values()
    )
    std, mean = torch.std_mean(images[:5000].float())
    model = torch_network.build_model(job).to(memory_format=torch.channels_last)
    criterion, optimizer = torch_network.create_criterion(job), torch_network.create_optimizer(job, model)
    scheduler = torch_network.create_scheduler(job, optimizer, job["epochs"] * -(-len(images) // job["batch_size"]))

    def compute_logits(images):
        return model(((images - mean) / std).contiguous(memory_format=torch.channels_last)).flatten(1)

    for _ in range(job["epochs"]):
        for sample_indices in torch.randperm(len(images)).split(job["batch_size"]):
            optimizer.zero_grad()
            criterion(compute_logits(images[sample_indices]), labels[sample_indices].long()).backward()
            optimizer.step()
            scheduler.step()
    accuracy = None
    if data_path.is_dir():
        model.eval()
        images, labels = map(torch.tensor, read_idx(data_path, "t10k"))
        with torch.inference_mode():
            accuracy = (
                (torch.cat([compute_logits(batch).argmax(1) for batch in images.split(250)]) == labels).float().mean()
            )
    if model_path:
        torch.save((model.state_dict(), mean, std), model_path)
    print(json.dumps({"test_accuracy": accuracy and float(accuracy)}))


def predict_image(job, model_path, image_path):
    """Print the class index that the network of `job`, with the weights in `model_path`, predicts for `image_path`."""
    from PIL import Image

    weights, mean, std = torch.load(model_path)
    model = torch_network.build_model(job).eval()
    model.load_state_dict(weights)
    image = torch.tensor(np.atleast_3d(Image.open(image_path))).permute(2, 0, 1)[None]
    with torch.inference_mode():
        print(int(model((image - mean) / std).argmax()))


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    command, job, *paths = sys.argv[1:]
    {"train": train_model, "predict": predict_image}[command](json.loads(job), *map(Path, paths))
