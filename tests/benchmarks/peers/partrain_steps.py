"""partrain's prediction and training steps, served like a peer's."""

import itertools
import time

import numpy as np

import partrain
from tests.benchmarks.engines import create_engine
from tests.benchmarks.workloads import PretrainedWorkload

WARM_UP_SECONDS = 2


def prepare_configurations(variant, job):
    """Return one (function, samples per call) for `job`.

    The `variant` "predict" passes all images of "data" to `outputs`, and "train" runs one fine-tuning step.
    """
    if variant == "predict":
        model, images = partrain.load(job["model"], **job.get("load_options", {})), np.load(job["data"])["x"]
        # A model starts its workers and requests huge pages after about a second of work, which is not to be timed.
        model.outputs(images)
        deadline = time.monotonic() + WARM_UP_SECONDS
        while time.monotonic() < deadline:
            model.outputs(images)
        return [(lambda: model.outputs(images), len(images))]
    workload = PretrainedWorkload(job["model_name"], job["batch_size"])
    engine, steps = create_engine(workload, worker_count=job["worker_count"]), itertools.count()
    return [(lambda: engine.train(next(steps), 0), workload.batch_size)]
