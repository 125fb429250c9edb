"""Pictures as a model's input: fitted to its size, with pixels on its scale."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from pytest_npu.checks.accuracy.preprocess import PictureFrame, PictureShape, fit, look_up
from pytest_npu.checks.parity.inputs import files
from pytest_npu.checks.parity.values import Array, describe_tensor, share_clipped, stored
from pytest_npu.checks.parity_options import Preprocessing
from pytest_npu.errors import UsageError
from pytest_npu.model import Tensor


class PictureInput:
    """Makes one input's arrays. ``bounds`` is the range of real numbers that the model takes."""

    def __init__(
        self,
        tensor: Tensor,
        shape: tuple[int, ...],
        bounds: tuple[float, float] | None,
        how: Preprocessing,
    ) -> None:
        if (layout := PictureShape.of(shape)) is None:
            wanted = describe_tensor(tensor, shape)
            raise UsageError(
                f"input {tensor.name!r} is {wanted}, not a picture: give preprocess a function"
            )
        self._tensor, self._shape, self._bounds, self._how = tensor, layout, bounds, how

    def take(self, item: Any) -> tuple[Array, PictureFrame]:
        """``item`` is a PIL image, or its pixels as an array of bytes."""
        from PIL import Image

        if not hasattr(item, "getbands"):
            array = files.as_array(item)
            array = array[..., 0] if array.shape[2:] == (1,) else array
            if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,)):
                raise UsageError(
                    f"preprocess={self._how.name!r} takes pictures, or uint8 arrays of height, "
                    f"width and colour; given {array.dtype} {list(array.shape)}"
                )
            item = Image.fromarray(array)
        pixels, frame = fit(files.eight_bit(item), self._shape, self._how.name, self._how.crop)
        return look_up(pixels, self._table, self._shape), frame

    @cached_property
    def _table(self) -> Array:
        """What the input holds for each value of a pixel, by colour if those differ."""
        tensor, how, pixels = self._tensor, self._how, np.arange(256)[:, None]
        if how.mean is not None or how.std is not None:
            mean, std = np.atleast_1d(how.mean or 0, how.std or 1)
            if max(len(mean), len(std)) > self._shape.colours:
                raise UsageError(f"input {tensor.name!r} is grey, so give one mean and one std")
            # Torchvision gives them as shares of white.
            white = 255 if std.max() < 1 and mean.max() <= 1 else 1
            values = (pixels / white - mean) / std
        elif tensor.dtype == np.uint8:
            return pixels.astype(np.uint8)
        elif self._bounds is not None:
            values = self._bounds[0] + pixels / 255 * (self._bounds[1] - self._bounds[0])
        elif how.name == "letterbox" and tensor.is_float:  # As every YOLO takes them.
            values = pixels / 255
        else:
            raise UsageError(
                f"the model does not say how pixels map to its input {tensor.name!r}: give "
                f"preprocess a mean and deviation, as in {{'name': {how.name!r}, 'mean': 127.5, "
                "'std': 127.5}, or a function from a PIL image to an array"
            )
        # Floats are quantized later, by the code that also counts how many are clipped.
        clips = self._bounds and share_clipped(values, self._bounds)
        return values if clips or len(tensor.scales) > 1 else stored(values, tensor)
