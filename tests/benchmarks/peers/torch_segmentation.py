"""The reference segmentation network in PyTorch: a timm backbone with a 64-channel feature pyramid.

As a script, it trains on random crops and prints the mean IoU of whole held-out images as JSON. As a module of
serve.py, it provides the network's training step.
"""

import argparse
import json
import math
import random
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

CROP_SIZE, BATCH_SIZE, PYRAMID_CHANNEL_COUNT = 256, 4, 64
MAX_LEARNING_RATE, WEIGHT_DECAY = 2e-3, 0.01
IGNORED = 255

torch.set_flush_denormal(True)


class FeaturePyramid(nn.Module):
    """Sums the features at strides 32 to 4 from the top down, and maps the finest sum to `class_count` logits."""

    def __init__(self, model_directory, class_count):
        super().__init__()
        self.backbone = timm.create_model(
            f"local-dir:{model_directory}", pretrained=True, features_only=True, out_indices=(1, 2, 3, 4)
        )
        self.laterals = nn.ModuleList(
            nn.Conv2d(channel_count, PYRAMID_CHANNEL_COUNT, 1)
            for channel_count in self.backbone.feature_info.channels()
        )
        self.head = nn.Sequential(
            nn.Conv2d(PYRAMID_CHANNEL_COUNT, PYRAMID_CHANNEL_COUNT, 3, padding=1, bias=False),
            nn.BatchNorm2d(PYRAMID_CHANNEL_COUNT),
            nn.ReLU(inplace=True),
            nn.Conv2d(PYRAMID_CHANNEL_COUNT, class_count, 1),
        )

    def forward(self, images):
        """Return the logits (sample, class, height, width) of the normalized `images`."""
        levels = [lateral(features) for lateral, features in zip(self.laterals, self.backbone(images), strict=True)]
        total = levels.pop()
        for level in reversed(levels):
            total = level + functional.interpolate(total, level.shape[2:])
        return functional.interpolate(self.head(total), images.shape[2:], mode="bilinear")


def create_training_step(model, variant):
    """Return the AdamW optimizer of `model`, and a function of images and masks that runs one step as `variant`."""
    optimizer = torch.optim.AdamW(model.parameters(), MAX_LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def compute_loss(images, masks):
        return functional.cross_entropy(model(images), masks, ignore_index=IGNORED)

    if "compile" in variant:
        compute_loss = torch.compile(compute_loss, dynamic=False, fullgraph=True)
    if "bf16" in variant:
        compute_loss = torch.autocast("cpu", torch.bfloat16)(compute_loss)

    def run_step(images, masks):
        optimizer.zero_grad()
        compute_loss(images, masks).backward()
        optimizer.step()

    return optimizer, run_step


def prepare_configurations(variant, job):
    """Return [(step function, samples per call)] for the peer name `variant` on `job`."""
    layout = torch.contiguous_format if "contiguous" in variant else torch.channels_last
    model = FeaturePyramid(job["timm_directory"], job["classes"]).train().to(memory_format=layout)
    images = torch.randn(BATCH_SIZE, 3, CROP_SIZE, CROP_SIZE).to(memory_format=layout)
    masks = torch.randint(job["classes"], (BATCH_SIZE, CROP_SIZE, CROP_SIZE))
    _, run_step = create_training_step(model, variant)
    return [(lambda: run_step(images, masks), BATCH_SIZE)]


def read_split(directory):
    """Return the uint8 images (3, height, width) and the stored masks in the two subdirectories of `directory`."""
    image_paths, mask_paths = (sorted(subdirectory.iterdir()) for subdirectory in sorted(directory.iterdir()))
    images = [torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1) for path in image_paths]
    return images, [torch.from_numpy(np.array(Image.open(path))) for path in mask_paths]


def crop_sample(image, mask):
    """Return the same random crop of `image` and `mask`, flipped horizontally half of the time."""
    top, left = (random.randint(0, side - CROP_SIZE) for side in mask.shape)
    crops = [values[..., top : top + CROP_SIZE, left : left + CROP_SIZE] for values in (image, mask)]
    return [crop.flip(-1) for crop in crops] if random.random() < 0.5 else crops


def main():
    """Train and score the network as the command line specifies."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory")
    parser.add_argument("train_directory", type=Path)
    parser.add_argument("held_out_directory", type=Path)
    parser.add_argument("--epochs", type=int, required=True, help="an epoch takes one crop of each image")
    parser.add_argument("--ignore-index", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    random.seed(arguments.seed)

    images, masks = read_split(arguments.train_directory)
    values = sorted({value for mask in masks for value in mask.unique().tolist()} - {arguments.ignore_index})
    class_count, class_indices = len(values), torch.full((256,), IGNORED)
    class_indices[values] = torch.arange(class_count)
    model = FeaturePyramid(arguments.model_directory, class_count).train().to(memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(model.backbone.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))

    def normalize_images(batch):
        return batch.to(torch.float32, memory_format=torch.channels_last).sub_(mean).div_(std)

    optimizer, run_step = create_training_step(model, "torch-channels-last")
    step_count = arguments.epochs * math.ceil(len(images) / BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, MAX_LEARNING_RATE, step_count, cycle_momentum=False)
    for _ in range(arguments.epochs):
        for sample_indices in torch.randperm(len(images)).split(BATCH_SIZE):
            crops = [crop_sample(images[index], masks[index]) for index in sample_indices.tolist()]
            image_batch, mask_batch = map(torch.stack, zip(*crops, strict=True))
            run_step(normalize_images(image_batch), class_indices[mask_batch.long()])
            scheduler.step()

    model.eval()
    confusion = torch.zeros(class_count**2)
    with torch.inference_mode():
        for image, mask in zip(*read_split(arguments.held_out_directory), strict=True):
            actual, predicted = class_indices[mask.long()], model(normalize_images(image[None]))[0].max(0).indices
            confusion += (actual * class_count + predicted)[actual != IGNORED].bincount(minlength=class_count**2)
    confusion = confusion.reshape(class_count, class_count)
    ious = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
    print(json.dumps({"mean_iou": float(ious.nanmean()), "cpu_seconds": time.process_time()}))


if __name__ == "__main__":
    main()
