"""ONNX Runtime's prediction. The path `job["onnx"]` may contain the field {batch_size}."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

CORE_COUNT = os.process_cpu_count()


def create_predictor(job, batch_size, thread_count):
    """Return a function that runs the model of `job` on `batch_size` images, with `thread_count` threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    path = job["onnx"].format(batch_size=batch_size)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    input_name = session.get_inputs()[0].name
    return lambda images: session.run(None, {input_name: images})


def list_batch_functions(job, images):
    """Return functions that each predict all `images`, with different uses of the cores."""
    predict_batch = create_predictor(job, len(images), CORE_COUNT)
    predict_serially = create_predictor(job, 1, 1)
    if len(images) == 1:
        return [lambda: predict_batch(images), lambda: predict_serially(images)]
    # The activations of a single image fit in the cache, which can outweigh the gain from batching.
    predict_image, pool = create_predictor(job, 1, CORE_COUNT), ThreadPoolExecutor(CORE_COUNT)
    return [
        lambda: predict_batch(images),
        lambda: list(map(predict_image, images[:, None])),
        lambda: list(pool.map(predict_serially, images[:, None])),
    ]


def prepare_configurations(variant, job):
    """Return (function, samples per call) for each batch size of `job` and thread setting. There is one `variant`."""
    images = np.load(job["data"])["x"].astype(np.float32)
    return [
        (function, batch_size)
        for batch_size in job["batch_sizes"]
        for function in list_batch_functions(job, images[:batch_size])
    ]
