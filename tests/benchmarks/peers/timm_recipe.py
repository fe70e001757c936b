"""The reference recipe as an optimized PyTorch script: timm_recipe MODEL_DIRECTORY DATA_DIRECTORY DTYPE

It fits the head to the frozen model's features, then trains the head and the last half of the layers. It prints the
test accuracy as JSON. DATA_DIRECTORY has train/CLASS/ and test/CLASS/; DTYPE is float32 or bfloat16.
"""

import json
import math
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch.nn import functional
from torchvision.datasets import ImageFolder

IMAGE_SIZE, BATCH_SIZE, EPOCH_COUNT = 224, 32, 5
MAX_LEARNING_RATE, WEIGHT_DECAY, MIN_CROP_FRACTION = 5e-4, 0.01, 0.7


def decode_image(path):
    """Return the image at `path`, resized to (IMAGE_SIZE, IMAGE_SIZE, 3) without keeping its aspect ratio."""
    with Image.open(path) as image:
        image.draft("RGB", (IMAGE_SIZE, IMAGE_SIZE))
        return np.asarray(image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))


def read_split(directory):
    """Return the uint8 images (sample, 3, height, width), stored channels-last, and the labels of `directory`."""
    paths, labels = zip(*ImageFolder(directory).samples, strict=True)
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        images = np.stack(list(pool.map(decode_image, paths)))
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.tensor(labels)


def augment_image(image):
    """Return a random resized crop of `image` (1, 3, height, width), flipped horizontally half of the time."""
    height, width = (round(IMAGE_SIZE * random.uniform(MIN_CROP_FRACTION, 1)) for _ in range(2))
    top, left = random.randint(0, IMAGE_SIZE - height), random.randint(0, IMAGE_SIZE - width)
    crop = image[:, :, top : top + height, left : left + width].contiguous(memory_format=torch.channels_last)
    resized = functional.interpolate(crop, IMAGE_SIZE, mode="bilinear")
    return resized.flip(3) if random.random() < 0.5 else resized


def fit_head(head, features, labels):
    """Set the linear layer `head` to the softmax regression of `labels` on `features` (sample, feature)."""
    mean, scale = features.mean(0), features.std(0).mean()
    regression = LogisticRegression(C=0.025, max_iter=1000).fit(((features - mean) / scale).numpy(), labels.numpy())
    # For two classes scikit-learn returns one row, which broadcasts to both and needs opposite signs.
    factors = torch.tensor([-0.5, 0.5]) if head.out_features == 2 else torch.ones(head.out_features)
    with torch.no_grad():
        head.weight.copy_(factors[:, None] * torch.from_numpy(regression.coef_) / scale)
        head.bias.copy_(factors * torch.from_numpy(regression.intercept_) - head.weight @ mean)


def main(model_directory, data_directory, dtype_name):
    """Train the timm model in `model_directory` on `data_directory`, computing in `dtype_name`."""
    torch.set_flush_denormal(True)
    images, labels = read_split(f"{data_directory}/train")
    model = timm.create_model(f"local-dir:{model_directory}", pretrained=True, num_classes=int(labels.max()) + 1)
    model = model.to(memory_format=torch.channels_last).eval()
    mean, std = (255 * torch.tensor(model.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))

    @torch.autocast("cpu", torch.bfloat16, enabled=dtype_name == "bfloat16")
    def run_model(batch, *, pre_logits=False):
        inputs = batch.to(torch.float32, memory_format=torch.channels_last).sub_(mean).div_(std)
        return model.forward_head(model.forward_features(inputs), pre_logits=pre_logits).float()

    with torch.no_grad():
        features = torch.cat([run_model(batch, pre_logits=True) for batch in images.split(BATCH_SIZE)])
    fit_head(model.get_classifier(), features, labels)

    layers = [module for module in model.modules() if list(module.parameters(recurse=False))]
    model.train()
    for layer in layers[: len(layers) // 2]:
        layer.requires_grad_(False).eval()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, weight_decay=WEIGHT_DECAY, fused=True)
    step_count = EPOCH_COUNT * math.ceil(len(images) / BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, MAX_LEARNING_RATE, step_count, cycle_momentum=False)
    for _ in range(EPOCH_COUNT):
        for sample_indices in torch.randperm(len(images)).split(BATCH_SIZE):
            batch = torch.cat([augment_image(images[index : index + 1]) for index in sample_indices.tolist()])
            optimizer.zero_grad()
            functional.cross_entropy(run_model(batch), labels[sample_indices]).backward()
            optimizer.step()
            scheduler.step()

    model.eval()
    test_images, test_labels = read_split(f"{data_directory}/test")
    with torch.inference_mode():
        predictions = torch.cat([run_model(batch).argmax(1) for batch in test_images.split(BATCH_SIZE)])
    print(
        json.dumps({"test_accuracy": float((predictions == test_labels).float().mean()), "train_records": len(images)})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
