"""A random data set gives the same samples, labels and split in every table and array layout."""

import json

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.samples import encode_png, load_source, save_image, write_idx, write_matlab


def iterate_layouts(directory, x, y):
    """Yield the name and the source of each layout of the images `x` (samples, height, width[, 3]) and labels `y`."""
    rows = (x if x.ndim == 3 else x.transpose(0, 3, 1, 2)).reshape(len(x), -1)
    paths = [save_image(directory / "images" / f"s{index}.png", image) for index, image in enumerate(x)]
    names = [path.name for path in paths]
    encoded = list(map(encode_png, x))
    frames = {
        "pixel columns": pd.DataFrame(rows).add_prefix("pixel").assign(label=y),
        "pixel strings": pd.DataFrame({"kind": y, "pixels": [" ".join(map(str, row)) for row in rows]}),
        "pixel lists": pd.DataFrame({"pixels": rows.tolist(), "label": y}),
        "file names": pd.DataFrame({"file": names, "age": rows[:, 0], "label": y}),
        "stems": pd.DataFrame({"kind": y, "id": [path.stem for path in paths]}),
    }
    for name, frame in frames.items():
        frame.to_csv(directory / "a.csv.gz", index=False)
        frame.to_csv(directory / "a.tsv", sep="\t")
        frame.to_parquet(directory / "a.parquet")
        for file_name in ("a.csv.gz", "a.tsv", "a.parquet"):
            yield f"{name} in {file_name}", directory / file_name
    for name in ("pixel strings", "stems"):
        frames[name].to_csv(directory / "a.csv", index=False, header=False)
        yield f"{name} without a header", directory / "a.csv"
    yield "data frame of pixels", frames["pixel columns"]
    yield "data frame of paths", pd.DataFrame({"path": paths, "label": y})
    yield "paths and labels", (paths, y.tolist())

    for name, column in (
        ("bytes", encoded),
        ("structs", [{"bytes": content} for content in encoded]),
        ("lists", x.tolist()),
    ):
        table = pa.table({"image": column, "label": y})
        (directory / name).mkdir()
        for shard, part in enumerate((table[:7], table[7:])):
            pq.write_table(part, directory / name / f"part-{shard}.parquet")
        yield f"shards of {name}", directory / name
    lines = [json.dumps({"file_name": name, "label": label}) for name, label in zip(names, y.tolist(), strict=True)]
    (directory / "images/metadata.jsonl").write_text("\n".join(lines))
    yield "metadata.jsonl", directory / "images"

    np.savez(directory / "a.npz", x=x, y=y)
    yield "npz", directory / "a.npz"
    with h5py.File(directory / "a.h5", "w") as file:
        file.update(x=x, y=np.strings.encode(y) if y.dtype.kind == "U" else y)
    yield "hdf5", directory / "a.h5"
    if y.dtype.kind == "i":
        yield "idx", write_idx(directory / "idx", x, y)
        yield "matlab", write_matlab(directory / "a.mat", x=np.moveaxis(x, 0, -1), y=y[:, None])


@pytest.mark.parametrize("seed", range(8))
def test_every_layout_gives_the_same_samples_labels_and_split(tmp_path, seed):
    random = np.random.default_rng(seed)
    count, side = random.integers(20, 50), random.integers(5, 12)
    x = random.integers(0, 256, (count, side, side, 3)[: 3 + seed % 2], np.uint8)
    classes = np.array(["cat", "sea lion", "émeu", "a,b"]) if seed % 4 > 1 else random.choice(200, 4, replace=False)
    y = random.permutation(classes[np.arange(count) % random.integers(2, 5)])
    expected = load_source((x, y), 0.2, 0.2, seed)
    assert np.array_equal(expected.train.images, x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2))
    for name, source in iterate_layouts(tmp_path, x, y):
        dataset = load_source(source, 0.2, 0.2, seed)
        assert np.array_equal(dataset.train.images, expected.train.images), name
        assert np.array_equal(np.array(dataset.preparation.labels(dataset.classes))[dataset.train.targets], y), name
        assert dataset.fingerprint == expected.fingerprint, name
