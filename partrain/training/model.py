"""Inference with a trained model."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from partrain.data.options import ReaderOptions
from partrain.data.samples import SPLIT_NAMES, DatasetSplit, ProgressCallback, ignore_progress
from partrain.data.value_ranges import estimate_value_range
from partrain.engine.engine import Engine
from partrain.engine.input_gradient import InputGradient
from partrain.engine.sample_runner import SampleRunner, select_sample_graph
from partrain.engine.trace import LayerTrace, trace_layers
from partrain.errors import InputError, format_suggestion
from partrain.ir.graph import OUTPUT, Graph
from partrain.ops.loss import Loss
from partrain.passes.algorithms import set_precision
from partrain.store.checkpoint import Checkpoint
from partrain.store.run_directory import RunPath
from partrain.tasks.base import FloatArray, Scores
from partrain.tasks.segmentation import find_likeliest_classes
from partrain.training.base_model import read_model
from partrain.training.embedding import flatten_embeddings, get_backbone, iterate_activations
from partrain.training.evaluation import Selection, select_evaluation_samples, select_prediction_samples
from partrain.training.grad_cam import compute_heatmaps, find_output_index, split_at_last_feature_map
from partrain.training.inference import Chunk, iterate_chunks
from partrain.training.observer import DownloadNotifier
from partrain.training.options import DEFAULT_PRECISION, READER_OPTIONS, validate_options
from partrain.training.tiling import iterate_images


class _EngineCache:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.engines: dict[str | None, Engine] = {}
        """By the name of the last node, None for the whole model with its loss, or "" for its one-sample form."""
        self.sample_runner: SampleRunner | None = None
        self.head_gradient: InputGradient | None = None


class Model:
    """The network and weights of `checkpoint`, run by `workers` processes (default: chosen from the workload).

    In every method, `x` is preprocessed as in training. It is an array of raw images, a data frame, or one or a list
    of paths, encoded images or PIL images.
    `part` selects a split of it: "train", "validation", "test" or "all". `options` are the reader options of
    `partrain predict`, such as `allow_out_of_range`.
    Compiled code and workers persist between calls, until `close`, the end of a `with` block, garbage collection or
    process exit.
    """

    def __init__(self, checkpoint: Checkpoint, workers: int | None = None) -> None:
        self.checkpoint, self.workers = checkpoint, workers
        self.graph, self.classes, self.task = checkpoint.graph, checkpoint.classes, checkpoint.task
        self._engine_caches: dict[int, _EngineCache] = {}
        """By process id: a forked child must not share its parent's arena or wait for its lock."""

    def predict(self, x: Any, *, part: str | None = None, **options: Any) -> Any:
        """Return one label per sample, in the type that the training data used. For regression, return `outputs`.

        A multi-label model returns 0 or 1, (samples, labels). A segmentation model returns masks in the values of the
        training masks: (samples, height, width), with a last axis of 3 for colors, or a list if their sizes differ.
        """
        split = self._read_split(x, part, options)
        if mask_format := self.checkpoint.preparation.mask_format:
            return _stack_if_same_shape([mask_format.to_values(mask) for mask in self.iterate_masks(split)])
        return np.concatenate([self.task.decode_outputs(chunk.outputs) for chunk in self.iterate_results(split)])

    def outputs(self, x: Any, *, part: str | None = None, **options: Any) -> Any:
        """Return (samples, *checkpoint.output_shape): probabilities under cross-entropy, else the raw outputs.

        A segmentation model returns (samples, classes, height, width) at the images' size, or a list if sizes differ.
        """
        if part is None and not options and (outputs := self._compute_unread_outputs(x)) is not None:
            return outputs
        split = self._read_split(x, part, options)
        if self.task.is_dense:
            # Blending can round a probability to just above 1.
            return _stack_if_same_shape(
                list(self._map_bands(split, lambda values: np.minimum(values, 1), ignore_progress))
            )
        return _collect_chunks((chunk.outputs for chunk in self.iterate_results(split)), len(split))

    def embed(self, x: Any, *, part: str | None = None, **options: Any) -> FloatArray:
        """Return (samples, features): the input of the head, which is the last dense layer.

        If the head is a convolution, its input is averaged over all positions.
        """
        split = self._read_split(x, part, options)
        return _collect_chunks(self.iterate_embeddings(split), len(split))

    def explain(self, x: Any, *, target: Any = None, part: str | None = None, **options: Any) -> FloatArray:
        """Return Grad-CAM heat maps in 0..1, (samples, height, width), over the images as the model sees them.

        `target` is the class to explain (default: the predicted one) or, for regression, an output index (default: 0).
        """
        split = self._read_split(x, part, options)
        return _collect_chunks(self.iterate_heatmaps(split, target), len(split))

    def evaluate(self, x: Any, y: Any = None, *, part: str | None = None, **options: Any) -> Scores:
        """Return the metrics for the targets `y`, which may be omitted if `x` is a path to labeled data.

        Unless `part` is "train" or "all", copies of training samples are left out.
        """
        data = x if y is None else (x, y)
        return self.evaluate_selection(
            select_evaluation_samples(self.checkpoint, data, part, _parse_reader_options(part, options))
        )

    def trace(self, x: Any, y: Any = None, *, part: str | None = None, **options: Any) -> list[LayerTrace]:
        """Return each layer's activations and gradients for the targets `y`, unfused and in evaluation mode."""
        split = self._read_split(x if y is None else (x, y), part, options, labelled=True)
        return self.trace_samples(split, split.index)

    def iterate_results(self, split: DatasetSplit, progress: ProgressCallback = ignore_progress) -> Iterator[Chunk]:
        """Yield the results for `split` in chunks, with outputs of the shape (samples, *checkpoint.output_shape).

        For segmentation, `split` must have masks, and the outputs are pixel counts.
        Raise InputError at the first sample whose outputs are not finite.
        """

        def report_progress(done: int) -> None:
            progress("Predicting", done, len(split))

        output_shape, scaling = self.graph.output_shape, self.checkpoint.target_scaling
        with self._acquire_engine() as engine:
            for chunk in iterate_chunks(engine, self.task, output_shape, scaling, split, report_progress):
                if self.task.is_dense:
                    _require_finite(chunk.losses, split, chunk.indices)
                    yield chunk
                else:
                    _require_finite(chunk.outputs, split, chunk.indices)
                    yield chunk._replace(outputs=chunk.outputs.reshape(-1, *self.checkpoint.output_shape))

    def iterate_masks(
        self, split: DatasetSplit, progress: ProgressCallback = ignore_progress
    ) -> Iterator[NDArray[np.uint8]]:
        """Yield the class indices (height, width) that a segmentation model predicts for each image of `split`."""
        return self._map_bands(split, find_likeliest_classes, progress)

    def _map_bands(
        self, split: DatasetSplit, convert: Callable[[FloatArray], NDArray[Any]], progress: ProgressCallback
    ) -> Iterator[NDArray[Any]]:
        """Yield `convert` of each image's probabilities, which is applied to a few rows at a time."""
        with self._acquire_engine() as engine:
            for index, bands in iterate_images(engine, split, lambda done: progress("Predicting", done, len(split))):
                parts = []
                for band in bands:
                    _require_finite(band.probabilities[:1], split, [index])
                    parts.append(convert(band.probabilities))
                yield np.concatenate(parts, axis=-2)

    def iterate_embeddings(
        self, split: DatasetSplit, progress: ProgressCallback = ignore_progress
    ) -> Iterator[FloatArray]:
        """Yield `embed` for `split` in chunks."""
        with self._acquire_engine(get_backbone(self.checkpoint)) as engine:
            for activations in iterate_activations(engine, split, progress, "Embedding"):
                yield flatten_embeddings(self.graph, activations)

    def iterate_heatmaps(
        self, split: DatasetSplit, target: Any = None, progress: ProgressCallback = ignore_progress
    ) -> Iterator[FloatArray]:
        """Yield `explain` for `split` in chunks. Raise InputError if Grad-CAM does not apply to the model."""
        backbone, head = split_at_last_feature_map(self.graph)
        output_index = find_output_index(self.checkpoint, target)
        with self._acquire_engine(backbone) as engine:
            cache = self._get_cache()
            cache.head_gradient = cache.head_gradient or InputGradient(head, self.checkpoint.weights)
            for activations in iterate_activations(engine, split, progress, "Explaining"):
                gradients = cache.head_gradient.compute_gradients(activations, output_index)
                yield compute_heatmaps(activations, gradients, self.graph.input_shape)

    def evaluate_selection(self, selection: Selection, progress: ProgressCallback = ignore_progress) -> Scores:
        """Return the metrics over all samples of the labeled `selection`."""
        metrics = self.task.create_metrics()
        for split in selection.splits:
            for chunk in self.iterate_results(split, progress):
                metrics.update(chunk.outputs, chunk.losses, chunk.targets)
        return dataclasses.replace(metrics.compute(), copy_count=selection.copy_count)

    def trace_samples(self, split: DatasetSplit, indices: NDArray[np.int64]) -> list[LayerTrace]:
        """Return `trace` for the samples `split.images[indices]` and their targets."""
        if self.task.is_dense:
            raise InputError("A segmentation model cannot be traced. `outputs` returns its probabilities.")
        assert split.targets is not None
        checkpoint, targets = self.checkpoint, self.task.encode_targets(split.targets[indices], self.graph.output_shape)
        if checkpoint.target_scaling:
            targets = checkpoint.target_scaling.standardize_targets(targets)
        images = split.images[indices]
        return trace_layers(
            self.graph, checkpoint.loss, checkpoint.mean, checkpoint.std, checkpoint.weights, images, targets
        )

    def close(self) -> None:
        """Stop the workers. The next call restarts them."""
        cache = self._get_cache()
        with cache.lock:
            for engine in cache.engines.values():
                engine.close()
            cache.engines, cache.head_gradient, cache.sample_runner = {}, None, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.checkpoint, self.workers)

    def __repr__(self) -> str:
        return f"<Model {self.graph.input_shape} -> {self.graph}>"

    def _read_split(
        self, data: Any, part: str | None, options: Mapping[str, Any], labelled: bool = False
    ) -> DatasetSplit:
        reader_options = _parse_reader_options(part, options)
        return select_prediction_samples(
            self.checkpoint, data, part, reader_options, labelled=labelled, require_part=True
        )

    @functools.cached_property
    def _unread_shape(self) -> tuple[int, ...] | None:
        """The shape of the uint8 images that the readers always accept and leave unchanged, if there is one."""
        shape, preparation = self.graph.input_shape, self.checkpoint.preparation
        value_range = estimate_value_range(preparation, self.checkpoint.mean, self.checkpoint.std).value_range
        accepts_bytes = preparation.depth == 8 and (value_range is None or value_range.maximum >= 64)
        has_few_outputs = self.graph.output_shape[1:] == (1, 1) and not self.task.is_dense
        return tuple(shape) if accepts_bytes and len(set(shape)) > 1 and has_few_outputs else None

    def _compute_unread_outputs(self, x: Any) -> FloatArray | None:
        """Return `outputs` if `x` needs no reader and the outputs are finite, else None."""
        if not (type(x) is np.ndarray and x.dtype == np.uint8 and x.shape[1:] == self._unread_shape):
            return None
        if not (len(x) and x.flags.c_contiguous):
            return None
        checkpoint, cache = self.checkpoint, self._get_cache()
        with cache.lock:
            try:
                if len(x) > 1:
                    outputs, _ = self._get_engine(None, self.graph, checkpoint.loss).evaluate(x)
                else:
                    if cache.sample_runner is None:
                        graph = select_sample_graph(self.graph)
                        key = None if graph is self.graph else ""
                        cache.sample_runner = SampleRunner(self._get_engine(key, graph, checkpoint.loss))
                    outputs = cache.sample_runner.compute_outputs(x)
            except BaseException:
                self.close()
                raise
        if checkpoint.target_scaling:
            outputs = checkpoint.target_scaling.restore_outputs(outputs)
        return outputs.reshape(-1, *checkpoint.output_shape) if np.isfinite(outputs).all() else None

    def _get_engine(self, key: str | None, graph: Graph, loss: Loss | None) -> Engine:
        checkpoint, engines = self.checkpoint, self._get_cache().engines
        if key not in engines:
            engines[key] = Engine(graph, loss, checkpoint.mean, checkpoint.std, worker_count=self.workers)
            engines[key].write_weights(checkpoint.weights)
            engines[key].set_temperature(checkpoint.temperature or 1)
        return engines[key]

    def _get_cache(self) -> _EngineCache:
        return self._engine_caches.get(pid := os.getpid()) or self._engine_caches.setdefault(pid, _EngineCache())

    @contextlib.contextmanager
    def _acquire_engine(self, backbone: Graph | None = None) -> Iterator[Engine]:
        """Yield the engine of the model, or of its leading layers `backbone`, to one thread at a time.

        Any exception but InputError discards all engines.
        """
        checkpoint, cache = self.checkpoint, self._get_cache()
        key, graph, loss = (
            (backbone.outputs[OUTPUT], backbone, None) if backbone else (None, self.graph, checkpoint.loss)
        )
        with cache.lock:
            try:
                yield self._get_engine(key, graph, loss)
            except InputError, GeneratorExit:
                raise
            except BaseException:
                self.close()
                raise


def _require_finite(values: NDArray[Any], split: DatasetSplit, indices: Sequence[int] | NDArray[np.int64]) -> None:
    """Raise InputError unless `values`, which have one row for each of the samples `indices`, are finite."""
    is_finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    if not is_finite.all():
        raise InputError(
            f"The outputs for sample {split.names[int(indices[int(is_finite.argmin())])]} are not finite. "
            "Check that its values are in the range of the training data."
        )


def _stack_if_same_shape(arrays: list[NDArray[Any]]) -> NDArray[Any] | list[NDArray[Any]]:
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else arrays


def _collect_chunks(chunks: Iterable[FloatArray], sample_count: int) -> FloatArray:
    """Concatenate `chunks`, which have `sample_count` rows in all, without holding them all in memory twice."""
    result, start = np.empty(0, np.float32), 0
    for chunk in chunks:
        if start == 0:
            result = np.empty((sample_count, *chunk.shape[1:]), np.float32)
        result[start : start + len(chunk)] = chunk
        start += len(chunk)
    return result


def _parse_reader_options(part: str | None, options: Mapping[str, Any]) -> ReaderOptions:
    if part not in (None, *SPLIT_NAMES, "all"):
        raise InputError(f"There is no part {part!r}. {format_suggestion(str(part), (*SPLIT_NAMES, 'all'))}")
    if name := next((name for name in options if name not in READER_OPTIONS), None):
        raise InputError(f"There is no option {name!r}. {format_suggestion(name, READER_OPTIONS)}")
    return ReaderOptions(**validate_options(options))


def load(run: RunPath, workers: int | None = None, *, precision: str | None = None) -> Model:
    """Load the model in `run`: a checkpoint file, or a run directory (its best.h5 if present, else checkpoint.h5).

    `run` can also be a Hugging Face id, a timm directory or an ONNX file; such a model has its own outputs.
    `workers` is the number of processes that compute predictions. `precision` is "auto", "float32" or "bfloat16";
    the default is a run's own, and "auto" for any other model.
    """
    values = validate_options({"workers": workers, "precision": precision})
    checkpoint = read_model(os.fspath(run), DownloadNotifier(shows_progress=True))
    precision = values.get("precision") or (checkpoint.graph.layout.precision if checkpoint.is_run else "auto")
    if precision == "auto" and not (checkpoint.origin and checkpoint.origin.is_pretrained):
        precision = DEFAULT_PRECISION
    checkpoint = dataclasses.replace(checkpoint, graph=set_precision(checkpoint.graph, precision))
    return Model(checkpoint, values.get("workers"))
