import io
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import Image, ImageOps, PngImagePlugin
from pydicom import encaps, uid

from partrain.data import decoding
from partrain.data.options import ReaderOptions
from partrain.data.preprocessing import Preprocessing
from partrain.data.samples import ReadRequest
from partrain.errors import InputError
from partrain.shapes import Shape
from partrain_workers import system
from tests.data.samples import create_samples, create_smooth_samples, load_source, read_source

RANDOM = np.random.default_rng(0).random((6, 20, 24))
BYTES = (RANDOM * 256).astype(np.uint8)
WORDS = (RANDOM * 4096).astype(np.uint16)
SIGNED = (RANDOM * 3000 - 1000).astype(np.int16)


def read_images(*images, reference=None, reader_version=2, **options):
    request = ReadRequest(ReaderOptions(**options), reference=reference, reader_version=reader_version)
    return decoding.read_images("set", images, request).images


def encode_image(image, image_format="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def encode_tiff(*arrays, **options):
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        for array in arrays:
            writer.write(array, **({"photometric": "minisblack"} | options))
    return buffer.getvalue()


def encode_dicom(values, syntax=uid.ExplicitVRLittleEndian, encode_frame=None, has_header=True, **elements):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, "RGB" if values.shape[-1] == 3 else "MONOCHROME2", min(12, 8 * values.itemsize))
    dataset.update(elements)
    dataset.file_meta.TransferSyntaxUID = syntax
    if encode_frame:
        dataset.PixelData = encaps.encapsulate([bytes(encode_frame(values.view(np.uint16) & 0xFFF))])
    if not has_header:
        del dataset.file_meta
        dataset.save_as(buffer := io.BytesIO(), implicit_vr=True, little_endian=True)
    else:
        dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def to_channels_last(bands):
    return np.ascontiguousarray(bands.transpose(1, 2, 0))


@pytest.mark.parametrize(
    "encode",
    [
        imagecodecs.png_encode,
        lambda pixels: imagecodecs.jpeg2k_encode(pixels, reversible=True),
        lambda pixels: encode_tiff(pixels, photometric="rgb", compression="lzw"),
        lambda pixels: b"P6\n# Comment\n24 20\n4095\n" + pixels.astype(">u2").tobytes(),
    ],
    ids=["png", "jp2", "tiff", "ppm"],
)
def test_16_bit_color_keeps_its_values(encode):
    for values in (WORDS[:3], WORDS[:3] // 16):
        assert np.array_equal(read_images(bytes(encode(to_channels_last(values))))[0], values)


@pytest.mark.parametrize("values", [BYTES, WORDS, SIGNED, SIGNED * np.int32(100), RANDOM.astype("f2"), BYTES / 4 - 9])
def test_tiff_bands_and_pages_are_channels(values):
    for count in (1, 2, 4, 6):
        expected = values[:count]
        contents = [encode_tiff(expected), encode_tiff(*expected), encode_tiff(to_channels_last(expected))]
        if count > 1:
            contents += [
                encode_tiff(to_channels_last(expected), planarconfig="contig", compression="zstd"),
                encode_tiff(expected, planarconfig="separate", tile=(16, 16)),
                encode_tiff(*expected, expected[0, ::2, ::2], metadata=None),
            ]
        assert np.array_equal(read_images(*contents), [expected] * len(contents))


def test_fourth_band_declared_as_opacity_is_a_channel_only_if_all_images_use_one():
    pixels, opaque = to_channels_last(BYTES[:4]), Image.fromarray(to_channels_last(BYTES[:3])).convert("RGBA")
    assert np.array_equal(read_images(encode_image(pixels, "TIFF"), encode_image(opaque, "TIFF"))[0], BYTES[:4])
    assert np.array_equal(read_images(encode_image(opaque, "TIFF"))[0], BYTES[:3])
    tiff, png = read_images(encode_image(pixels, "TIFF"), encode_image(pixels)).astype(int)
    assert tiff.shape == (3, 20, 24) and abs(tiff - png).max() <= 1
    assert np.array_equal(read_images(Image.fromarray(pixels), reference=Preprocessing(Shape(4, 20, 24)))[0], BYTES[:4])


def test_image_with_another_band_count_than_most_is_named():
    five, gray = encode_tiff(BYTES[:5]), encode_image(BYTES[0])
    with pytest.raises(InputError, match=r"image 2 cannot be decoded \(it has 5 bands or pages, but .* 1 channels"):
        read_images(gray, gray, five)
    with pytest.raises(InputError, match=r"image 0 cannot be decoded .* samples have 5 channels"):
        read_images(gray, five, five)


def test_signed_images_join_unsigned_ones_but_floats_do_not():
    assert np.array_equal(read_images(encode_tiff(SIGNED[0]), encode_tiff(WORDS[0]))[:, 0], [SIGNED[0], WORDS[0]])
    for other in (BYTES, WORDS):
        with pytest.raises(InputError, match="no common scale"):
            read_images(encode_tiff(RANDOM[0]), encode_tiff(other[0]))


def test_bands_are_resized_like_gray_images():
    expected = [ImageOps.pad(Image.fromarray(band.astype(np.float32)), (12, 12)) for band in SIGNED]
    assert np.array_equal(read_images(encode_tiff(SIGNED), shape=Shape(6, 12, 12))[0], expected)


def test_truncated_stack_is_refused():
    content = encode_tiff(*BYTES, metadata=None)
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        offset = tiff.pages[-1].offset
    for size in (offset, offset + 50, len(content) - 40):
        with pytest.raises(InputError, match="cannot be decoded"):
            read_images(content[:size])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_pillow_does(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(BYTES[0], exif=exif))))
    for values in (BYTES[0], BYTES[0].astype(np.uint16)):
        for image_format in ("PNG", "TIFF"):
            assert np.array_equal(read_images(encode_image(values, image_format, exif=exif))[0, 0], expected)


def test_version_1_reads_the_high_byte_the_first_page_and_a_white_background():
    color = bytes(imagecodecs.png_encode(to_channels_last(WORDS[:3])))
    assert np.array_equal(read_images(color, reader_version=1)[0], WORDS[:3] >> 8)
    assert np.array_equal(read_images(encode_tiff(*BYTES), reader_version=1)[0], BYTES[:1])
    assert read_images(Image.new("LA", (4, 4), (255, 9)), reader_version=1).min() == 255


@pytest.mark.parametrize(("gray", "background"), [(255, 0), (240, 0), (0, 255), (128, 255)])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_shape_on_transparency_contrasts_with_its_background(gray, background, mode):
    is_shape = RANDOM[0] > 0.7
    image = Image.fromarray(np.dstack([np.full_like(BYTES[0], gray), is_shape * np.uint8(255)]))
    content = encode_image(image.convert("RGBA").quantize(method=2) if mode == "P" else image.convert(mode))
    assert np.array_equal(read_images(content)[0, 0], np.where(is_shape, gray, background))


def test_unusual_metadata_does_not_affect_the_pixels():
    pixels = to_channels_last(BYTES[:3])
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    png, jpeg, exif = encode_image(pixels), encode_image(pixels, "JPEG"), b"Exif\0\0IIU\0\x18\0\0\0" + bytes(24)
    wrong_checksum = b"\0\0\0\3tEXta\0b" + zlib.crc32(b"other").to_bytes(4)
    for expected, content in [
        (png, encode_image(pixels, icc_profile=bytes(2**21))),
        (png, encode_image(pixels, pnginfo=text)),
        (png, encode_image(pixels, exif=exif)),
        (png, encode_image(pixels, "WEBP", exif=exif, lossless=True)),
        (png, png[:33] + wrong_checksum + png[33:]),
        (jpeg, encode_image(pixels, "JPEG", exif=exif, dpi=(72, 72))),
        (jpeg, jpeg[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + jpeg[2:]),
    ]:
        for shape in (None, Shape(3, 10, 12)):
            assert np.array_equal(read_images(content, shape=shape), read_images(expected, shape=shape))


def test_heic_is_decoded_upright():
    pixels = to_channels_last(create_smooth_samples(1, 16)[0][0])[:, :12]
    (exif := Image.Exif())[0x0112] = 6
    heif = pillow_heif.from_pillow(Image.fromarray(pixels))
    heif.save(buffer := io.BytesIO(), quality=-1, chroma=444, exif=exif.tobytes())
    assert abs(to_channels_last(read_images(buffer.getvalue())[0]) - np.rot90(pixels, -1).astype(int)).max() <= 2


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (WORDS[0], {}, WORDS[:1]),
        (WORDS[0], {"has_header": False}, WORDS[:1]),
        (WORDS[0], {"RescaleSlope": 0.5, "RescaleIntercept": -1024}, WORDS[:1] / 2 - 1024),
        (WORDS[0], {"PhotometricInterpretation": "MONOCHROME1"}, 4095 - WORDS[:1]),
        (SIGNED[:4], {}, SIGNED[:4]),
        (to_channels_last(BYTES[:3]), {}, BYTES[:3]),
        (SIGNED[0], {"syntax": uid.JPEGLSLossless, "encode_frame": imagecodecs.jpegls_encode}, SIGNED[:1]),
        (
            SIGNED[0],
            {
                "syntax": uid.JPEGLosslessSV1,
                "encode_frame": lambda frame: imagecodecs.jpeg8_encode(frame, lossless=True, bitspersample=12),
            },
            SIGNED[:1],
        ),
    ],
)
def test_dicom_is_rescaled_and_inverted(values, options, expected):
    assert np.array_equal(read_images(encode_dicom(values, **options))[0], expected)


def test_dicom_files_need_no_suffix(tmp_path):
    for name, values in zip(["a/IM0001", "a/1.2.840.5", "b/x.dcm"], SIGNED, strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encode_dicom(values))
    dataset = load_source(tmp_path)
    assert np.array_equal(dataset.train.images[:, 0], SIGNED[[1, 0, 2]])
    assert np.array_equal(read_source(tmp_path / "a/IM0001", dataset).images[0], SIGNED[:1])


def test_missing_dicom_extra_is_named_even_if_invalid_images_are_skipped(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/0.dcm").write_bytes(encode_dicom(WORDS[0]))
    script = """
import sys
from partrain.data.dataset import load_dataset
from partrain.data.options import ReaderOptions
sys.modules["pydicom"] = None
load_dataset(sys.argv[1], options=ReaderOptions(skip_invalid_images=True))
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert "InputError: DICOM files require the extra `dicom`" in result.stderr


@pytest.mark.parametrize("side", [8, 200], ids=["one thread", "threads"])
def test_invalid_images_are_all_reported_or_dropped_with_their_rows(tmp_path, monkeypatch, side):
    monkeypatch.setattr(system, "count_cores", lambda: 3)
    x, y = create_samples(80, (side, side))
    images = [encode_image(image) for image in x]
    invalid = {0: b"", 4: images[4][:-40], 41: tmp_path / "missing.png", 79: encode_tiff(np.full((8, 8), np.nan))}
    images = [invalid.get(index, image) for index, image in enumerate(images)]
    valid = [index for index in range(80) if index not in invalid]
    with pytest.raises(InputError, match="--skip-invalid-images") as caught:
        read_images(*images)

    cells = [f"cell{index}" for index in range(80)]
    request = ReadRequest(ReaderOptions(shape=Shape(1, side, side), skip_invalid_images=True))
    samples = decoding.read_images(
        "set", images, request, y, groups=cells, columns={"id": cells}, line_numbers=range(2, 82)
    )
    assert np.array_equal(samples.images[:, 0], x[valid])
    assert np.array_equal(samples.labels, y[valid])
    assert samples.names == valid
    assert samples.groups == samples.columns["id"] == [cells[index] for index in valid]
    assert samples.locate(0) == "set, line 3"
    for lines in (str(caught.value).splitlines()[1:], request.notes):
        listed = [line.partition(" cannot")[0].strip() for line in lines]
        assert listed == ["set, image 0", "set, image 4", str(invalid[41]), "set, image 79"]


def test_paths_bytes_and_pillow_images_give_the_same_sample(tmp_path):
    x, y = create_samples(6)
    (path := tmp_path / "a.png").write_bytes(encode_image(x[0]))
    dataset, inputs = load_source((x, y)), [path, str(path), path.read_bytes(), Image.fromarray(x[0])]
    for data in (*inputs, inputs, tuple(inputs[2:])):
        assert (read_source(data, dataset).images == x[0]).all()
    assert len(read_source(inputs, dataset)) == 4
