"""A small picture of what a model was given, for a report."""

from __future__ import annotations

import base64
import io

import numpy as np

from pytest_npu.checks.accuracy.labels import Array
from pytest_npu.checks.accuracy.preprocess import PictureShape

_SIDE = 256


def thumbnail(array: Array, shape: PictureShape) -> str | None:
    """A JPEG in base 64, with the input's least value as black and its greatest as white."""
    from PIL import Image

    if array.dtype.kind not in "iuf" or not array.size:
        return None
    values = np.moveaxis(array[0], 0, -1) if shape.channels_first else array[0]
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    pixels = ((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)
    image, file = Image.fromarray(pixels if shape.colours == 3 else pixels[..., 0]), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
