"""OpenVINO's prediction. The path `job["onnx"]` may contain the field {batch_size}."""

import os
import sys
from functools import partial

import numpy as np

# Without this package, OpenVINO sends no usage statistics.
sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402

CORE = openvino.Core()
ALL_THREADS = {"INFERENCE_NUM_THREADS": os.process_cpu_count(), "ENABLE_HYPER_THREADING": True}


def compile_model(job, input_shape, properties):
    """Return the model of `job`, compiled for the static `input_shape` with OpenVINO's `properties`."""
    model = CORE.read_model(job["onnx"].format(batch_size=input_shape[0]))
    model.reshape(list(input_shape))
    return CORE.compile_model(model, "CPU", properties)


def predict_asynchronously(queue, images):
    """Submit each of `images` to the AsyncInferQueue `queue` as a request of its own, and wait for all."""
    for image in images[:, None]:
        queue.start_async(image, share_inputs=True)
    queue.wait_all()


def prepare_configurations(variant, job):
    """Return (function, samples per call) for each thread setting, in the precision that `variant` names."""
    [batch_size] = job["batch_sizes"]
    images = np.load(job["data"])["x"][:batch_size].astype(np.float32)
    # The default precision is bfloat16 wherever the CPU has it.
    precision = {"INFERENCE_PRECISION_HINT": "bf16" if "bf16" in variant else "f32"}
    functions = []
    for threads in ({}, ALL_THREADS, *([{"INFERENCE_NUM_THREADS": 1}] if batch_size == 1 else [])):
        model = compile_model(job, images.shape, precision | {"PERFORMANCE_HINT": "LATENCY"} | threads)
        request = model.create_infer_request()
        request.set_input_tensor(openvino.Tensor(images, shared_memory=True))
        functions.append(partial(request.infer, share_outputs=True))
    if batch_size > 1:
        for threads in ({}, ALL_THREADS | {"NUM_STREAMS": os.process_cpu_count()}):
            model = compile_model(job, images[:1].shape, precision | {"PERFORMANCE_HINT": "THROUGHPUT"} | threads)
            functions.append(partial(predict_asynchronously, openvino.AsyncInferQueue(model), images))
    return [(function, batch_size) for function in functions]
