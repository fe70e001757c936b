"""Decodes DICOM files to their modality's unit, such as Hounsfield units."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from partrain.errors import InputError

try:
    import pydicom
    from pydicom import encaps, uid
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
except ImportError:
    raise InputError("DICOM files require the extra `dicom`: pip install 'partrain[dicom]'") from None


def decode_dicom(content: bytes, check_shape: Callable[[tuple[int, ...]], None]) -> NDArray[Any]:
    """Return the (channels, height, width) values of the file `content`, with channels for each of its frames.

    Gray values are rescaled, and inverted if the lowest means white. `check_shape` is called before decoding.
    """
    dataset = pydicom.dcmread(io.BytesIO(content), force=True)
    if "Rows" not in dataset:
        raise ValueError("it is a DICOM file without an image")
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    shape = (frame_count, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
    check_shape(shape)
    frames = _decode_frames(dataset, frame_count).reshape(shape)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        frames = apply_color_lut(frames[..., 0], dataset)[..., :3]
    elif dataset.SamplesPerPixel == 1:
        frames = np.array([_rescale_frame(frame, index, dataset) for index, frame in enumerate(frames)])
    return frames.transpose(0, 3, 1, 2).reshape(-1, dataset.Rows, dataset.Columns)


def _decode_frames(dataset: pydicom.Dataset, frame_count: int) -> NDArray[Any]:
    import imagecodecs

    syntax = dataset.file_meta.TransferSyntaxUID
    # pydicom would require further packages for these, which are common in clinical archives.
    if syntax not in (uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes):
        return dataset.pixel_array
    decode: Any = imagecodecs.jpegls_decode if syntax in uid.JPEGLSTransferSyntaxes else imagecodecs.jpeg8_decode
    encoded_frames = encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count)
    frames = np.array([decode(frame) for frame in encoded_frames])
    if not dataset.PixelRepresentation:
        return frames
    # JPEG has only unsigned values, so the sign bit is extended.
    unused_bit_count: int = 8 * frames.itemsize - dataset.BitsStored
    return (frames << unused_bit_count).view(f"i{frames.itemsize}") >> unused_bit_count


def _rescale_frame(frame: NDArray[Any], frame_index: int, dataset: pydicom.Dataset) -> NDArray[Any]:
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        # This mirrors the range that the stored bits can hold, so the result does not depend on the image's content.
        frame = -1 - frame if dataset.PixelRepresentation else 2**dataset.BitsStored - 1 - frame
    # Enhanced files keep the rescale parameters in functional groups.
    groups = [
        *dataset.get("PerFrameFunctionalGroupsSequence", [])[frame_index : frame_index + 1],
        *dataset.get("SharedFunctionalGroupsSequence", []),
    ]
    parameters = next((item for group in groups for item in group.get("PixelValueTransformationSequence", [])), dataset)
    rescaled = apply_modality_lut(frame, parameters)
    return frame if np.array_equal(rescaled, frame) else rescaled
