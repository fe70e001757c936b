"""Format 2, which every save writes. docs/run-folder.md specifies it.

The index is derived from `Checkpoint`: a new field with a default, there or in a nested dataclass, is stored under its
own name. A field that holds an array needs a row in `_ARRAY_FIELDS`.
"""

import dataclasses
from typing import Annotated, Any, get_type_hints

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from partrain.kernels.layouts import LAYOUTS, SAMPLE_LANES
from partrain.models.serialization import StoredNode, deserialize_graph, serialize_graph
from partrain.ops.loss import LossName
from partrain.store.checkpoint import Checkpoint
from partrain.store.decoding import ArrayReader, validate_input_shape
from partrain.store.hdf5 import Hdf5Builder
from partrain.store.header import FORMAT_VERSION, build_header
from partrain.store.history import Count
from partrain.store.serialization import decode_json, encode_json
from partrain.tasks import infer_task

_ARRAY_FIELDS = {
    "mean": ("input/mean", "<f4"),
    "std": ("input/std", "<f4"),
    "target_mean": ("target/mean", "<f4"),
    "target_std": ("target/std", "<f4"),
    "best_holdout_losses": ("data/best_holdout_losses", "<f4"),
    "source_hashes": ("data/source_hashes", "<u8"),
    "sample_hashes": ("data/sample_hashes", "<u8"),
}
"""The HDF5 path and dtype of each `Checkpoint` field that is an array. An optional field's default must be None."""
_ATTRIBUTE_FIELDS = ("temperature",)
"""The scalar `Checkpoint` fields that are also root attributes, unless they are None."""


@dataclasses.dataclass(frozen=True)
class _StoredLoss:
    """The arguments of `Task.build_loss`. `regression` is for other programs that read the index."""

    name: LossName
    smoothing: float
    class_weights: tuple[float, ...] | None
    regression: bool


_FIELD_TYPES = get_type_hints(Checkpoint, include_extras=True)
_INDEX_FIELDS = [
    field
    for field in dataclasses.fields(Checkpoint)
    if field.name not in ("graph", "loss", "weights", "moments", "best_weights", *_ARRAY_FIELDS)
]
_OPTIONAL_FIELDS = {field.name for field in dataclasses.fields(Checkpoint) if field.default is None}
_Index: Any = dataclasses.make_dataclass(
    "Index",
    [
        ("model", str),
        ("nodes", tuple[StoredNode, ...]),
        ("loss", _StoredLoss),
        ("moments", Annotated[tuple[str, ...], Meta(max_length=8)] | None),
        ("offsets", dict[str, int]),
        ("shapes", dict[str, Annotated[tuple[Count, ...], Meta(max_length=8)]]),
        ("layout", str, dataclasses.field(default=SAMPLE_LANES.name)),
        *(
            (
                field.name,
                _FIELD_TYPES[field.name],
                dataclasses.field(default=field.default, default_factory=field.default_factory),
            )
            for field in _INDEX_FIELDS
        ),
    ],
    kw_only=True,
)


def encode_checkpoint(checkpoint: Checkpoint) -> list[memoryview]:
    """Return the byte chunks of the file for `checkpoint`. They are views of its arrays, not copies."""
    model, moments, loss = str(checkpoint.graph), checkpoint.moments, checkpoint.loss
    attributes = {name: value for name in _ATTRIBUTE_FIELDS if (value := getattr(checkpoint, name)) is not None}
    groups = {"layers": checkpoint.weights} | {f"optimizer/{name}": group for name, group in (moments or {}).items()}
    offsets, shapes = {}, {}
    with Hdf5Builder({"format_version": FORMAT_VERSION, "model": model, **attributes}) as builder:
        for field_name, (path, dtype) in _ARRAY_FIELDS.items():
            if (values := getattr(checkpoint, field_name)) is not None:
                offsets[path], shapes[path] = builder.add_array(path, np.asarray(values, dtype)), np.shape(values)
        for group, tensors in groups.items():
            for name, values in tensors.items():
                offsets[f"{group}/{name}"] = builder.add_array(f"{group}/{name}", np.asarray(values, "<f4"))
        for name, values in (checkpoint.best_weights or {}).items():
            # Frozen tensors, and all tensors when the best epoch is the latest, are stored once.
            if _have_equal_bits(values, checkpoint.weights[name]):
                builder.add_link(f"best/{name}", f"layers/{name}")
                offsets[f"best/{name}"] = offsets[f"layers/{name}"]
            else:
                offsets[f"best/{name}"] = builder.add_array(f"best/{name}", np.asarray(values, "<f4"))
        builder.add_strings("classes", checkpoint.classes)
        index_json = encode_json(
            {
                "model": model,
                "nodes": serialize_graph(checkpoint.graph),
                "layout": checkpoint.graph.layout.name,
                "loss": _StoredLoss(loss.function, loss.label_smoothing, loss.class_weights, not checkpoint.classes),
                "moments": None if moments is None else list(moments),
                "offsets": offsets,
                "shapes": shapes,
            }
            | {field.name: getattr(checkpoint, field.name) for field in _INDEX_FIELDS}
        )
        index_offset = builder.add_array("index", np.array(index_json))
        body = builder.build_chunks()
    return [memoryview(build_header(body, index_offset, len(index_json))), *body]


def decode_checkpoint(index_json: bytes, body: memoryview) -> Checkpoint:
    """Decode a format 2 file, given as its JSON index and its body. Raise ValueError if it is invalid."""
    index = decode_json(index_json, _Index)
    graph = deserialize_graph(index.nodes, validate_input_shape(index.preparation.shape), index.model)
    if index.layout not in LAYOUTS or not all(n.op.supports_layout(n, LAYOUTS[index.layout]) for n in graph.nodes):
        raise ValueError(f"the layers do not support the layout {index.layout[:40]!r}")
    graph = dataclasses.replace(graph, layout=LAYOUTS[index.layout])
    reader = ArrayReader(body, index.offsets)
    arrays: dict[str, Any] = {
        field_name: reader.read_array(path, index.shapes.get(path, ()), dtype)
        for field_name, (path, dtype) in _ARRAY_FIELDS.items()
        if path in index.offsets or field_name not in _OPTIONAL_FIELDS
    }
    moments = {}
    for moment_name in index.moments or ():
        group = f"optimizer/{moment_name}"
        # A frozen tensor has no moments.
        shapes = {name: shape for name, shape in graph.trainable_shapes.items() if f"{group}/{name}" in index.offsets}
        moments[moment_name] = reader.read_tensors(group, shapes)
    has_best_weights = index.moments is not None and index.progress.best_epoch is not None
    return Checkpoint(
        graph=graph,
        loss=infer_task(index.classes, index.preparation).build_loss(
            index.loss.name, index.loss.smoothing, index.loss.class_weights
        ),
        weights=reader.read_tensors("layers", graph.tensor_shapes),
        moments=None if index.moments is None else moments,
        best_weights=reader.read_tensors("best", graph.tensor_shapes) if has_best_weights else None,
        **arrays | {field.name: getattr(index, field.name) for field in _INDEX_FIELDS},
    )


def _have_equal_bits(first: NDArray[np.float32], second: NDArray[np.float32]) -> bool:
    """Compare as integers, because 0.0 == -0.0."""
    return first is second or np.array_equal(first.view(np.uint32), second.view(np.uint32))
