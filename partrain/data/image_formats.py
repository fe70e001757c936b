"""Opens image files: with Pillow, or with the format's own library where Pillow would lose stored values."""

import contextlib
import io
import logging
import math
import re
import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from partrain.data.limits import MAX_DECODED_VALUES

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
UNSUPPORTED_SUFFIXES = (".jxl", ".svg", ".dng", ".cr2", ".cr3", ".nef", ".arw")
"""JPEG XL, vector graphics and camera raw files. They count as images so that they are reported, not ignored."""
_SUFFIXES = frozenset(
    (".jpg", ".jpeg", ".png", ".mpo", ".heic", ".heif", ".hif", ".dcm", ".dicom", *UNSUPPORTED_SUFFIXES)
)
# Pillow hands the first two to other programs, and only recognizes the others.
_EXCLUDED_FORMATS = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
_NETPBM_HEADER = re.compile(rb"P([56])" + rb"(?:\s|#[^\n]*\n)+(\d+)" * 3 + rb"\s")
_MAX_TRAILING_BANDS = 16

# Without a handler, these libraries' remarks on metadata would be written to stderr, once for each file.
for _logger_name in ("imagecodecs", "tifffile"):
    logging.getLogger(_logger_name).addHandler(logging.NullHandler())


class BandImage(NamedTuple):
    """An image whose values are as its file stores them."""

    bands: NDArray[Any]
    """(bands, height, width), of any real dtype."""
    has_alpha: bool = False
    """Whether the file declares its last band as opacity."""
    is_measurement: bool = False
    """Whether the values are in a scanner's unit, which integer files of the same data set share."""


@cache
def _get_pillow_formats() -> dict[str, str]:
    known = Image.registered_extensions()
    return {suffix: name for suffix, name in known.items() if name in Image.OPEN and name not in _EXCLUDED_FORMATS}


def is_image_name(name: str) -> bool:
    """Return whether the file `name` has the suffix of an image format."""
    suffix = name[name.rfind(".") :].lower()
    return suffix in _SUFFIXES or suffix in _get_pillow_formats()


def is_dicom(content: bytes) -> bool:
    """Return whether `content`, the first 132 bytes of a file or more, has DICOM's signature."""
    return content[128:132] == b"DICM"


def check_decoded_size(shape: tuple[int, ...]) -> None:
    """Raise ValueError if the `shape` that a file declares has more than MAX_DECODED_VALUES values."""
    if not 0 < math.prod(shape) <= MAX_DECODED_VALUES:
        raise ValueError(f"it declares {math.prod(shape):,} values, and the limit is {MAX_DECODED_VALUES:,}")


def open_image(content: bytes, reader_version: int) -> Image.Image | BandImage:
    """Open the image file whose bytes are `content`. A Pillow image has not been decoded or turned upright yet.

    With `reader_version` 1, Pillow reads every format that it knows, with 8 bits of color and only the first page.
    """
    # Old DICOM files have no signature, and start with an element of group 2 or 8.
    if is_dicom(content) or re.match(rb"[\x02\x08]\x00[\x00\x01\x05\x08\x16]\x00", content):
        from partrain.data import dicom

        return BandImage(dicom.decode_dicom(content, check_decoded_size), is_measurement=True)
    if content[4:8] == b"ftyp" and b"avi" not in content[8:32]:
        from pillow_heif import HeifImageFile

        image: Image.Image = HeifImageFile(io.BytesIO(content))  # type: ignore[no-untyped-call]
        check_decoded_size((3, *image.size))
        return image
    if reader_version > 1 and (band_image := _decode_stored_values(content)):
        return band_image
    # Loading all of Pillow's formats is slow, and these two are most images.
    if content.startswith((b"\xff\xd8", PNG_SIGNATURE)):
        try:
            image = _open_jpeg_or_png(content)
            if image.format == "PNG":
                image.load()
            return image
        except UnidentifiedImageError, ValueError, SyntaxError:
            # Pillow refuses intact pixels if a color profile or a text is malformed, or over 1 MB.
            return _open_jpeg_or_png(_strip_metadata(content))
    return Image.open(io.BytesIO(content), formats=tuple(dict.fromkeys(_get_pillow_formats().values())))


def _open_jpeg_or_png(content: bytes) -> Image.Image:
    """Like `Image.open`, without its warning for an image of over half the pixels at which it raises an error."""
    factory = PngImagePlugin.PngImageFile if content.startswith(PNG_SIGNATURE) else JpegImagePlugin.jpeg_factory
    try:
        image = factory(io.BytesIO(content))
    except SyntaxError, IndexError, TypeError, struct.error:
        raise UnidentifiedImageError from None
    if image.width * image.height > 2 * (Image.MAX_IMAGE_PIXELS or math.inf):
        raise Image.DecompressionBombError
    return image


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation of `image`, 1 to 8. It is 1, upright, if the EXIF data is missing or malformed."""
    with contextlib.suppress(Exception):  # The parser raises errors of every type.
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in range(1, 9):
            return int(orientation or 1)
    return 1


def _orient_bands(bands: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn (bands, height, width) `bands` upright, given their EXIF `orientation`."""
    bands = bands.mT if orientation in (5, 6, 7, 8) else bands
    bands = bands[:, ::-1] if orientation in (3, 4, 7, 8) else bands
    return bands[:, :, ::-1] if orientation in (2, 3, 6, 7) else bands


def _strip_metadata(content: bytes) -> bytes:
    """Return a PNG or JPEG file without the optional parts that affect neither its values nor its orientation."""
    is_png = content.startswith(PNG_SIGNATURE)
    position = 8 if is_png else 2
    parts = [content[:position]]
    while len(header := content[position : position + 8]) == 8 and (is_png or header[1] >= 0xE0):
        if is_png:
            length = int.from_bytes(header[:4]) + 12
            is_required = header[4:5].isupper() or header[4:] in (b"tRNS", b"eXIf")
        else:
            length, is_required = int.from_bytes(header[2:4]) + 2, header[4:] in (b"Exif", b"Adob")
        if is_required:
            parts.append(content[position : position + length])
        position += length
    return b"".join([*parts, content[position:]])


def _create_band_image(pixels: NDArray[Any], orientation: int = 1) -> BandImage:
    """Convert (height, width) or (height, width, channels) `pixels`, whose second or fourth channel is opacity."""
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    return BandImage(_orient_bands(bands, orientation), has_alpha=len(bands) in (2, 4))


def _decode_stored_values(content: bytes) -> BandImage | None:
    """Decode `content` if it may have more bits, bands or pages than Pillow keeps, and else return None."""
    if content.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return _decode_tiff(content)
    if content.startswith(PNG_SIGNATURE) and content[24:25] == b"\x10":
        import imagecodecs

        content = _strip_metadata(content)
        header = Image.open(io.BytesIO(content), formats=("PNG",))
        orientation = get_orientation(header) if b"eXIf" in content else 1
        return _create_band_image(imagecodecs.png_decode(content), orientation)
    if content.startswith((b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  ")):
        import imagecodecs

        check_decoded_size(Image.open(io.BytesIO(content), formats=("JPEG2000",)).size)
        return _create_band_image(imagecodecs.jpeg2k_decode(content))
    if (match := _NETPBM_HEADER.match(content)) and int(match[4]) > 255:
        shape = (int(match[3]), int(match[2]), 1 if match[1] == b"5" else 3)
        check_decoded_size(shape)
        return _create_band_image(np.frombuffer(content, ">u2", math.prod(shape), match.end()).reshape(shape))
    return None


def _decode_tiff(content: bytes) -> BandImage | None:
    """Return a channel for each band of each full-size page, or None if Pillow must convert the colors."""
    import tifffile
    from tifffile import EXTRASAMPLE, PHOTOMETRIC

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        if not tiff.series:
            raise ValueError("it has no pages")
        page = max((series.keyframe for series in tiff.series), key=lambda page: page.imagelength * page.imagewidth)
        size = (page.imagelength, page.imagewidth)
        # Pages of another size are previews, and a GeoTIFF's masks are not bands.
        stacks = [
            series
            for series in tiff.series
            if (series.keyframe.imagelength, series.keyframe.imagewidth) == size and not series.keyframe.is_mask
        ]
        value_count = sum(series.size for series in stacks)
        is_single_page = value_count == page.size
        is_plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and page.bitspersample == 8
        if is_single_page and page.bitspersample <= 8 and not is_plain:
            return None
        check_decoded_size((value_count,))
        for frame in (frame for series in stacks for frame in series.pages):
            # tifffile fills in zeros for pages and strips that are missing.
            if frame is None or max(map(sum, zip(frame.dataoffsets, frame.databytecounts, strict=True))) > len(content):
                raise ValueError("it is truncated")
        # The link after the last page is 0, unless the pages that it leads to are missing.
        link_offset = tiff.pages.next_page_offset or 0
        if content[link_offset : link_offset + 4] != bytes(4):
            raise ValueError("it is truncated")
        arrays = [
            np.moveaxis(series.asarray(maxworkers=1), [series.axes.index(axis) for axis in "YX"], (-2, -1))
            for series in stacks
        ]
        arrays = [array.reshape(-1, *size) for array in arrays]
        bands = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        # tifffile writes an array of (height, width, bands) as `height` pages of `width` rows.
        is_array = len(stacks) == 1 and stacks[0].kind == "shaped" and stacks[0].axes == "QYX"
        if (
            is_array
            and size[1] < min(len(bands), size[0])
            and (size[1] <= _MAX_TRAILING_BANDS or len(bands) == size[0])
        ):
            bands = bands.transpose(2, 0, 1)
        has_alpha = is_single_page and page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        bands = bands * np.uint8(255) if bands.dtype == bool else bands
        return BandImage(_orient_bands(bands, page.tags.valueof("Orientation", 1)), has_alpha and len(bands) in (2, 4))
