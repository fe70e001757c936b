"""Checkpoints with a mutated index and a correct digest, which anyone can compute.

For a long run: python -m tests.store.fuzzing ITERATION_COUNT
"""

import io
import json
import random
import sys
import tempfile
from pathlib import Path

import h5py

from partrain.errors import InputError
from partrain.store.format_2 import encode_checkpoint
from partrain.store.header import HEADER_BYTES, build_header
from partrain.store.metrics import encode_metrics
from partrain.store.run_directory import read_checkpoint
from tests.store.samples import create_checkpoint

CONTENT = b"".join(encode_checkpoint(create_checkpoint(best=True)))
with h5py.File(io.BytesIO(CONTENT)) as _file:
    INDEX = bytes(_file["index"][()])

EDGE_VALUES = [
    *(None, True, 0, 1, -1, 3, 2**31, 2**63, -(10**30), 10**400, 0.5, -1e308, float("nan"), float("inf")),
    *("", "int", "mse", "\x1b[2J", "\udcff", "../../x", "dense(1000000) dense(1000000) dense(3)", "residual(" * 99),
    *([], {}, [0, 0, 0], [10**6] * 3, ["x"] * 3, [[]], {"steps": -1}),
]


def replace_index(index: bytes) -> bytes:
    """Return the sample checkpoint's bytes with another JSON `index` and a correct header."""
    body = CONTENT[HEADER_BYTES:] + index
    return build_header([memoryview(body)], len(body) - len(index), len(index)) + body


def iterate_entries(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from iterate_entries(node[key])


def mutate_index(generator: random.Random) -> bytes:
    if generator.random() < 0.2:
        offset = generator.randrange(len(INDEX))
        return INDEX[:offset] + generator.randbytes(generator.randrange(3)) + INDEX[offset + generator.randrange(3) :]
    index = json.loads(INDEX)
    node, key = generator.choice(list(iterate_entries(index)))
    if generator.random() < 0.2:
        del node[key]
    else:
        node[key] = generator.choice(EDGE_VALUES)
    return json.dumps(index).encode()


def fuzz_index(directory: Path, iteration_count: int) -> int:
    """Assert that each mutation is refused in one printable line or is usable. Return the number refused."""
    path, refused_count = directory / "mutated.h5", 0
    for seed in range(iteration_count):
        path.write_bytes(replace_index(mutate_index(random.Random(seed))))
        try:
            checkpoint = read_checkpoint(path)
        except InputError as error:
            assert str(error).isprintable() and len(str(error)) < 500, seed
            refused_count += 1
        else:
            assert {name: values.shape for name, values in checkpoint.weights.items()} == checkpoint.graph.tensor_shapes
            assert len(checkpoint.preparation.labels(checkpoint.classes)) == checkpoint.graph.output_shape.size, seed
            assert encode_checkpoint(checkpoint) and encode_metrics(checkpoint.history), seed
    return refused_count


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        print(fuzz_index(Path(scratch_directory), int(sys.argv[1])), "refused")
