"""Damaged files are read or refused, and never raise anything else. FUZZ_EXAMPLES=20000 searches for longer."""

import contextlib
import gzip
import io
import os
import random

import numpy as np
import pytest

from partrain.errors import InputError
from partrain.shapes import Shape
from tests.data.samples import (
    create_samples,
    create_table,
    encode_idx,
    format_table,
    load_source,
    read_source,
    save_image,
    write_idx,
)

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "200"))
X, Y = create_samples(6, (3, 3), classes=2)
CELLS = [
    "",
    " ",
    "0",
    "1",
    "-1",
    "0.5",
    "1,5",
    "1e999",
    "9" * 400,
    "nan",
    "x",
    "label",
    "id",
    "#",
    "# ",
    "²",
    "٣",
    "1_0",
]
CELLS += ['"', '""', '"a,b"', "\0", "\n", "\r", "\t", ";", "\ufeff", "pixel1", "\udcff", "True"]


def try_reading(data, seed, **options):
    try:
        with contextlib.suppress(InputError):
            dataset = load_source(data, None, **options)
            assert np.isfinite(dataset.normalization("standard")).all()
            assert len(dataset.train.targets) == len(dataset.train.images)
            dataset.preparation.labels(dataset.classes)
        for labelled in (False, True):
            with contextlib.suppress(InputError):
                assert read_source(data, TRAINED, labelled=labelled, **options).images.shape[1:] == (1, 3, 3)
    except Exception as error:
        error.add_note(f"seed {seed}, hints {options}")
        raise


TRAINED = load_source((X, Y))


def corrupt(content, generator):
    content = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(generator.choice([16, len(content) + 1]))
        content[start : start + generator.choice([0, 1, 1, 1, 4, 1000])] = generator.choice(
            [b"", b"\0", b"\1", b"\x0d", b"\0" * 4, b"\xff" * 4, generator.randbytes(1)]
        )
    return content


def test_damaged_idx_files_are_read_or_refused(tmp_path):
    for seed in range(EXAMPLES):
        generator = random.Random(seed)
        name, array = generator.choice([("train-images-idx3-ubyte", X), ("train-labels-idx1-ubyte", Y)])
        code, dtype = generator.choice([(0x08, "u1"), (0x0D, ">f4")])
        content = encode_idx(array.astype(dtype), code)
        variants = (
            corrupt(content, generator),
            gzip.compress(corrupt(content, generator)),
            corrupt(gzip.compress(content, mtime=0), generator),
        )
        (write_idx(tmp_path, X, Y) / name).write_bytes(generator.choice(variants))
        try_reading(tmp_path, seed)


def test_damaged_tables_are_read_or_refused(tmp_path):
    options = {"header": [True, False], "label_column": ["first", "last", "label", "pixel1"], "loss": ["mse"]}
    options |= {"shape": [Shape(1, 3, 3), Shape(1, 1, 1)], "task": ["classify", "regress"]}
    for seed in range(EXAMPLES):
        generator = random.Random(seed)
        table = create_table(X, Y, generator.random() < 0.5, generator.random() < 0.5)[
            : generator.choice([1, 2, 7, 7, 7])
        ]
        for _ in range(generator.randint(1, 3)):
            start, cut, cells = (
                generator.randrange(11),
                generator.choice([0, 1, 1, 9]),
                generator.choices(CELLS, k=generator.choice([0, 1, 1, 9])),
            )
            for row in generator.choice([table, table[:1], [generator.choice(table)]]):
                row[start : start + cut] = cells
        (path := tmp_path / "a.csv").write_text(
            format_table(table, generator.choice(",,;\t ")), errors="surrogateescape"
        )
        try_reading(
            path,
            seed,
            **{name: generator.choice(values) for name, values in options.items() if generator.random() < 0.2},
        )


@pytest.mark.parametrize("name", ["a.npz", "a.npy", "a.png", "a.jpg"])
def test_other_damaged_files_are_read_or_refused(tmp_path, name):
    path, file = tmp_path / name, io.BytesIO()
    if name == "a.npz":
        np.savez_compressed(file, x=X, y=Y)
    elif name == "a.npy":
        np.save(file, X)
    content = file.getvalue() or save_image(path, X[0]).read_bytes()
    for seed in range(EXAMPLES // 4):
        path.write_bytes(corrupt(content, random.Random(seed)))
        try_reading(path, seed)
