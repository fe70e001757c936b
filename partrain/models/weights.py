"""Initial weights, and the digest of a set of weights."""

import hashlib

import numpy as np

from partrain.ir.graph import Graph
from partrain.ir.parameters import Initializer, Weights


def create_initial_weights(graph: Graph, seed: int) -> Weights:
    """Return the first value of every tensor. A layer's random values depend only on `seed` and its index."""
    weights = {}
    for node in graph.layers:
        for name, parameter in node.parameters.items():
            if isinstance(parameter.initial, Initializer):
                values = parameter.initial.sample(
                    np.random.default_rng([0, seed, node.layer_index or 0]), parameter.shape
                )
            else:
                values = np.full(parameter.shape, parameter.initial)
            weights[node.get_tensor_name(name)] = values.astype(np.float32)
    return weights


def compute_digest(tensors: Weights) -> str:
    """Return the hexadecimal SHA-256 of the tensors' names, shapes and bits."""
    digest = hashlib.sha256()
    for name, values in sorted(tensors.items()):
        digest.update(f"{name}{values.shape}".encode())
        digest.update(np.ascontiguousarray(values, "<f4").data)
    return digest.hexdigest()
