"""Fitting a picture to a model's input, and finding places in the input on the picture again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pytest_npu.checks.accuracy.labels import Array

if TYPE_CHECKING:
    from PIL.Image import Image

#: Ultralytics pads with this grey.
PADDING = 114


@dataclass(frozen=True)
class PictureShape:
    """The layout of an input that takes a picture."""

    height: int
    width: int
    colours: int
    channels_first: bool

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> PictureShape | None:
        if len(shape) == 4 and shape[3] in (1, 3):
            return cls(shape[1], shape[2], shape[3], False)
        if len(shape) == 4 and shape[1] in (1, 3):
            return cls(shape[2], shape[3], shape[1], True)
        return None


@dataclass(frozen=True)
class PictureFrame:
    """Where a picture lies in a model's input."""

    #: The picture's width and height in pixels, if the sample came from a picture.
    size: tuple[int, int] | None = None
    #: Its left, top, right and bottom edges, as shares of the input. A crop's lie outside.
    edges: tuple[float, float, float, float] = (0, 0, 1, 1)
    #: A user's function did not say, so the picture is taken to be stretched.
    assumed: bool = False

    def _origin_and_extent(self) -> tuple[Array, Array]:
        left, top, right, bottom = self.edges
        return np.array([left, top] * 2), np.array([right - left, bottom - top] * 2)

    def to_picture(self, corners: Array) -> Array:
        """Boxes in shares of the input, as shares of the picture and cut off at its edges."""
        origin, extent = self._origin_and_extent()
        return np.asarray(np.clip((corners - origin) / extent, 0, 1))

    def to_input(self, corners: Array) -> Array:
        origin, extent = self._origin_and_extent()
        return np.asarray(corners * extent + origin)

    def mask_to_picture(self, classes: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """A map of the input's classes on a picture of this shape, and which pixels it covers."""
        left, top, right, bottom = self.edges
        places, inside = [], []
        for axis, (start, end) in enumerate([(top, bottom), (left, right)]):
            shares = start + (np.arange(shape[axis]) + 0.5) / shape[axis] * (end - start)
            length = classes.shape[axis]
            places.append(np.clip(shares * length, 0, length - 1).astype(int))
            inside.append((shares >= 0) & (shares < 1))
        return classes[places[0]][:, places[1]], np.outer(*inside)


def fit(image: Image, shape: PictureShape, how: str, crop: float = 1) -> tuple[Array, PictureFrame]:
    """The pixels of ``shape``, as height, width and colour. ``crop`` is the share that is kept."""
    from PIL import Image

    mode, (width, height) = "RGB" if shape.colours == 3 else "L", image.size
    image = image if image.mode == mode else image.convert(mode)
    wanted, bilinear = (shape.width, shape.height), Image.Resampling.BILINEAR
    ratios = shape.width / width, shape.height / height
    if how == "letterbox":
        across, down = (max(round(side * min(ratios)), 1) for side in image.size)
        left, top = (shape.width - across) // 2, (shape.height - down) // 2
        fitted = Image.new(mode, wanted, (PADDING,) * shape.colours)
        fitted.paste(image.resize((across, down), bilinear), (left, top))
        edges: tuple[float, ...] = (left, top, left + across, top + down)
    elif how == "center-crop":
        scale = max(ratios) / crop
        x, y = max(width - shape.width / scale, 0) / 2, max(height - shape.height / scale, 0) / 2
        fitted = image.resize(wanted, bilinear, (x, y, width - x, height - y))
        edges = (-x * scale, -y * scale, (width - x) * scale, (height - y) * scale)
    else:
        fitted, edges = image.resize(wanted, bilinear), (0, 0, *wanted)
    pixels = np.asarray(fitted).reshape(shape.height, shape.width, shape.colours)
    return pixels, framed((width, height), edges, shape)


def framed(size: tuple[int, int], edges: tuple[float, ...], shape: PictureShape) -> PictureFrame:
    """The frame of a picture whose edges are given in the input's pixels."""
    left, top, right, bottom = map(float, edges)
    width, height = shape.width, shape.height
    return PictureFrame(size, (left / width, top / height, right / width, bottom / height))


def same_proportions(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Whether one width and height is the other scaled, give or take its rounding to pixels."""
    return abs(first[0] * second[1] / (first[1] * second[0]) - 1) <= 0.03


def look_up(pixels: Array, table: Array, shape: PictureShape) -> Array:
    """The input for these pixels. ``table`` has a row for each of the 256 values of a pixel."""
    if table.shape[1] == 1:
        values = table[:, 0].take(pixels)
    else:
        values = np.stack([table[:, n].take(pixels[..., n]) for n in range(shape.colours)], -1)
    return np.asarray(values.transpose(2, 0, 1) if shape.channels_first else values)[None]
