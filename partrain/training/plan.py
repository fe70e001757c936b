"""Describes what a run that starts from a trained model will do, and how long that should take."""

from partrain.training.activations import ModelInputs
from partrain.training.observer import TrainingPlan
from partrain.training.spec import RunSpec

ASSUMED_FLOPS_PER_WORKER = 40e9


def build_plan(spec: RunSpec, inputs: ModelInputs, step: int, fits_probe: bool, worker_count: int) -> TrainingPlan:
    """Return the plan of `spec` from `step` on. `inputs` are what the engine reads: `spec.inputs` or their cache."""
    assert spec.origin is not None
    graph, options, is_cached = spec.graph, spec.options, inputs is not spec.inputs
    sample_count = sum(map(len, inputs.splits.values()))
    trainable_nodes = [node for node in graph.nodes if not node.is_frozen]
    forward_flop_count = inputs.graph.flop_count
    # The two gradients of a layer each cost as much as its forward pass.
    epoch_flop_count = sample_count * forward_flop_count + 2 * len(inputs.train) * sum(
        node.flop_count for node in trainable_nodes
    )
    flop_count = epoch_flop_count * (options.epochs - step / spec.steps_per_epoch)
    flop_count += sample_count * (graph.flop_count - forward_flop_count + fits_probe * forward_flop_count)
    return TrainingPlan(
        source=spec.origin.source,
        license=spec.origin.license,
        parameter_count=graph.parameter_count,
        trainable_count=sum(node.parameter_count for node in trainable_nodes),
        fits_probe=fits_probe,
        epoch_count=options.epochs if options.lr else 0,
        has_fallback=options.probe == "fallback",
        holdout_count=len(inputs.holdout or ()),
        cache_bytes=sum(split.images.nbytes for split in inputs.splits.values()) if is_cached else 0,
        flop_count=flop_count,
        flops_per_second=ASSUMED_FLOPS_PER_WORKER * worker_count,
    )
