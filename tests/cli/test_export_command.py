import csv
import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from partrain.cli.main import main
from tests.store.samples import create_checkpoint, save_run

PAGE = Path(__file__).parents[2] / "docs" / "predicting.md"


def write_photos(directory):
    """Mixed sizes and modes: rotated by EXIF, transparent, with a palette, and large enough for JPEG draft mode."""
    rng = np.random.default_rng(0)

    def create_photo(mode, *size):
        return Image.fromarray(rng.integers(0, 256, (5, 5, 4), np.uint8)).resize(size).convert(mode)

    directory.mkdir()
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    create_photo("RGB", 200, 120).save(directory / "camera.jpg", exif=exif)
    create_photo("RGB", 8, 8).save(directory / "exact.jpg")
    create_photo("L", 9, 31).save(directory / "grey.JPG")
    create_photo("RGBA", 20, 12).save(directory / "logo.png")
    create_photo("P", 5, 7).save(directory / "palette.gif")


@pytest.mark.parametrize("channel_count", [1, 3])
def test_documented_onnx_example_matches_predict(tmp_path, monkeypatch, capsys, channel_count):
    monkeypatch.chdir(tmp_path)
    save_run("run", create_checkpoint("dense(classes)", (channel_count, 8, 8)))
    write_photos(tmp_path / "photos")
    assert main(["export", "run", "--output", "model.onnx"]) == main(["predict", "run", "--data", "photos"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    [example] = [block for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S) if "onnx" in block]
    exec(example, namespace := {})
    assert len(rows) == 5
    for row in rows:
        assert namespace["classify"](row["record"]) == (
            row["prediction"],
            pytest.approx(float(row["confidence"]), abs=1e-5),
        )
