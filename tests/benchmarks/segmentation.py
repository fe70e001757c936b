"""A training step of the reference segmentation network, compared with PyTorch."""

import contextlib
import itertools
import math
import os
import time
from dataclasses import replace

import numpy as np

from partrain.engine.cropping import CropSampler
from partrain.engine.engine import Engine
from partrain.engine.recipe import Recipe
from partrain.engine.trainer import TrainingJob
from partrain.ir.graph import OUTPUT, GraphBuilder
from partrain.models.decoder import find_feature_maps
from partrain.models.notation import parse_layers
from partrain.models.sources import load_pretrained_model
from partrain.models.weights import create_initial_weights
from partrain.ops.merge import Add
from partrain.ops.optimizers import Adam
from partrain.ops.pixel_loss import SegmentationLoss
from partrain.passes.algorithms import prefer_channel_lanes
from partrain.shapes import Shape
from tests.benchmarks.pretrained import RECIPE_MODEL_NAME, select_training_peers
from tests.benchmarks.processes import FrameworkServer
from tests.benchmarks.runner import PEER_MALLOC_ENVIRONMENT
from tests.benchmarks.tables import find_fastest, format_median, format_ratio, print_header, print_row
from tests.benchmarks.workloads import PretrainedWorkload

CROP_SHAPE, BATCH_SIZE = Shape(3, 256, 256), 4
CLASS_COUNTS = 2, 11
"""Those of the data sets membrane and camvid."""


def build_reference_graph(classifier, class_count):
    """Return the network of peers/torch_segmentation.py, given its backbone as the graph `classifier`."""
    # timm's last feature map is the wide convolution in front of the global pool.
    last = next(node for node in reversed(classifier.nodes) if node.output_shape[1:] != (1, 1))
    builder = GraphBuilder.extend(replace(classifier, nodes=classifier.nodes[: classifier.nodes.index(last) + 1]))

    def add_layers(terms, *inputs):
        for op in terms:
            index = len(builder.nodes)
            inputs = [builder.add(f"pyramid_{index}", op, inputs, layer_index=index, title=str(op))]
        return inputs[0]

    lateral = parse_layers("conv(64,1)", class_count)
    total = add_layers(lateral, last.name)
    for features in reversed(find_feature_maps(classifier)[1:-1]):
        upsampled = add_layers(parse_layers("upsample(2)", class_count), total)
        total = add_layers([Add()], add_layers(lateral, features.name), upsampled)
    head = "conv(64,3,pad=1,bias=none) batchnorm relu conv(classes,1) upsample(4,mode=bilinear)"
    return prefer_channel_lanes(builder.build({OUTPUT: add_layers(parse_layers(head, class_count), total)}))


def create_reference_engine(class_count, worker_count):
    """Return an engine that trains the reference network on one batch of random crops, with `worker_count` workers."""
    model = load_pretrained_model(PretrainedWorkload(RECIPE_MODEL_NAME).model_id).adapt(CROP_SHAPE)
    graph, rng = build_reference_graph(model.graph, class_count), np.random.default_rng(0)
    images = rng.integers(256, size=BATCH_SIZE * CROP_SHAPE.size, dtype=np.uint8)
    masks = rng.integers(class_count, size=len(images) // CROP_SHAPE.channels, dtype=np.uint8)
    sampler = CropSampler(masks, np.tile(CROP_SHAPE[1:], (BATCH_SIZE, 1)), CROP_SHAPE[1:], class_count)
    recipe = Recipe(Adam(weight_decay=0.01), 2e-3, "constant", BATCH_SIZE, 10**6)
    job = TrainingJob(images, masks, np.arange(BATCH_SIZE), recipe, sampler)
    engine = Engine(graph, SegmentationLoss(), model.mean, model.std, job, worker_count=worker_count)
    weights = create_initial_weights(graph, 0)
    backbone_names = replace(graph, nodes=[node for node in graph.nodes if node in model.graph.nodes]).parameters
    engine.write_weights(weights | {name: model.weights[name] for name in backbone_names})
    return engine


def create_measurement(engine, seconds):
    """Return a function that trains `engine` for about `seconds`, and returns its crops per second."""
    steps = itertools.count()

    def measure_throughput(step_count):
        start_time = time.perf_counter()
        for step in itertools.islice(steps, step_count):
            engine.train(step, 0)
        return step_count * BATCH_SIZE / (time.perf_counter() - start_time)

    # The first steps run before the workers have started.
    measure_throughput(10)
    step_count = math.ceil(seconds * measure_throughput(3) / BATCH_SIZE)
    return lambda: measure_throughput(step_count)


def benchmark_training_step(runner):
    """Throughput of training MobileNetV3 with a feature pyramid, compared with PyTorch."""
    peers = [*runner.select_peers("torch-contiguous"), *select_training_peers(runner)]
    model_directory = str(PretrainedWorkload(RECIPE_MODEL_NAME).fetch_directory())
    title = "Training MobileNetV3 with a 64-channel pyramid at 256x256, batch 4, in crops per second."
    print_header(title, "classes", "partrain", *peers, "over the fastest")
    for class_count in CLASS_COUNTS:
        server = FrameworkServer(runner.peer_python, "torch_segmentation", runner.environment | PEER_MALLOC_ENVIRONMENT)
        with contextlib.closing(server), create_reference_engine(class_count, os.process_cpu_count()) as engine:
            replies = server.call("prepare", peers, {"timm_directory": model_directory, "classes": class_count})
            peer_measurements = {
                name: measure for name, reply in replies.items() if (measure := runner.tune_peer(server, name, reply))
            }
            results = runner.run_rounds(
                {"partrain": create_measurement(engine, runner.peer_seconds)}, peer_measurements
            )
        cells = (format_median(results.get(name), ",.1f") for name in ("partrain", *peers))
        print_row(class_count, *cells, format_ratio(results, "partrain", find_fastest(results, peers)))
