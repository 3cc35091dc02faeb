"""The sliding windows of convolutions and pools."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxtrain.graph import Builder, Op, Value


def spatial_sizes(g: Builder, x: Value) -> Value:
    """The sizes of the axes after the batch and the channels."""
    return g.sizes(g.dim(x, axis) for axis in range(2, x.rank))


def indices_below(g: Builder, size: int | Value) -> Value:
    """The int64 vector ``0, 1, …, size - 1``."""
    return g.Range(0, g.reshape(g.sizes([size]), []), 1)


def known(sizes: Value) -> list[int] | None:
    """The entries of an integer vector, if they are known now."""
    return None if sizes.constant is None else [int(size) for size in sizes.constant]


def pad_spatial(g: Builder, x: Value, before: Value, after: Value) -> Value:
    """Add zeros around the spatial axes, or crop them where the amounts are negative."""
    amounts = g.Concat(g.sizes([0, 0]), before, g.sizes([0, 0]), after, axis=0)
    if amounts.constant is not None and not amounts.constant.any():
        return x
    return g.Pad(x, amounts)


@dataclass(frozen=True)
class Windows:
    """Along each axis, tap ``k`` of window ``p`` lies at ``p·stride + k·dilation - before``.

    The values are int64 vectors with an entry for each spatial axis, constant if shapes are static.
    """

    g: Builder
    image: Value
    kernel: Value
    counts: Value
    before: Value
    strides: list[int]
    dilations: list[int]

    @classmethod
    def of(cls, g: Builder, op: Op, image: Value, kernel: Value, counts: Value) -> Windows:
        """The windows that the attributes of `op` describe."""
        rank = int(image.dims[0])
        strides, dilations = (op.get(name) or [1] * rank for name in ("strides", "dilations"))
        before = g.sizes((op.get("pads") or [0] * rank)[:rank])
        mode = op.get("auto_pad", "NOTSET")
        if mode.startswith("SAME") or op.get("output_shape"):
            extra = op.get("output_padding") or 0
            total = (counts - 1) * strides + (kernel - 1) * dilations + 1 + extra - image
            # Where long strides leave pixels over, onnxruntime's pools crop them, its Conv crops
            # one fewer, and its ConvTranspose none.
            if op.kind == "Conv":
                total += g.cast(total < 0, np.int64)
            elif op.kind == "ConvTranspose":
                total = g.Max(total, 0)
            before = (total if mode == "SAME_UPPER" else total + 1) / 2
        elif mode == "VALID":
            before = g.sizes([0] * rank)
        return cls(g, image, kernel, counts, before, strides, dilations)

    @property
    def rank(self) -> int:
        return len(self.strides)

    @property
    def after(self) -> Value:
        """How far the last window goes past the image. Negative if it stops short."""
        span = (self.counts - 1) * self.strides + (self.kernel - 1) * self.dilations + 1
        return span - self.before - self.image

    @property
    def n_taps(self) -> Value:
        return self.g.ReduceProd(self.kernel)

    @property
    def n_windows(self) -> Value:
        return self.g.ReduceProd(self.counts)

    @property
    def n_pixels(self) -> Value:
        return self.g.ReduceProd(self.image)

    @property
    def are_tiles(self) -> bool:
        """Whether each window begins where the one before it ends."""
        return known(self.kernel) == self.strides and set(self.dilations) == {1}

    @property
    def are_flush(self) -> bool:
        """Whether the windows are known to begin and end at the edges of the image."""
        return known(self.before) == known(self.after) == [0] * self.rank

    def coordinates(self) -> list[Value]:
        """For each axis, where the taps lie along it, as a matrix ``[taps, windows]``."""
        g, found = self.g, []
        for axis in range(self.rank):
            kernel, count, before = (
                g.Gather(vector, [axis]) for vector in (self.kernel, self.counts, self.before)
            )
            alone = [-1 if other == axis else 1 for other in range(self.rank)]
            taps = g.reshape(
                indices_below(g, kernel) * self.dilations[axis], alone + [1] * self.rank
            )
            starts = g.reshape(indices_below(g, count) * self.strides[axis] - before, alone)
            grid = g.Expand(taps + starts, g.sizes([self.kernel, self.counts]))
            found.append(g.reshape(grid, [self.n_taps, self.n_windows]))
        return found

    def pixels(self) -> Value:
        """The flat index of the pixel under each tap, or `n_pixels` for one in the padding."""
        g = self.g
        flat, inside = g.constant(0, np.int64), g.constant(True)
        for axis, coordinate in enumerate(self.coordinates()):
            size = g.Gather(self.image, [axis])
            flat = flat * size + coordinate
            inside = g.And(inside, g.And(coordinate >= 0, coordinate < size))
        return g.Where(inside, flat, self.n_pixels)

    def unfold(self, x: Value, axis: int, *, taps_first: bool = True) -> Value:
        """Replace an axis of flattened pixels by the two axes of taps and of windows."""
        if self.are_flush and self.are_tiles and set(self.strides) == {1}:
            return self.g.Unsqueeze(x, [axis if taps_first else axis + 1])
        g, pixels = self.g, self.pixels()
        if not self.are_flush:
            x = g.Pad(x, [0, 1], None, [axis])
        return g.Gather(x, pixels if taps_first else g.Transpose(pixels, perm=[1, 0]), axis=axis)

    def convolve(self, x: Value, w: Value, group: int = 1) -> Value:
        """From the image to the windows: the weighted sum over each window."""
        g, pads = self.g, known(self.g.sizes([self.before, self.after]))
        if pads is None or min(pads) < 0:
            x, pads = pad_spatial(g, x, self.before, self.after), None
        return g.Conv(x, w, group=group, pads=pads, strides=self.strides, dilations=self.dilations)

    def spread(self, y: Value, w: Value, group: int = 1) -> Value:
        """From the windows to the image: the transpose of `convolve`."""
        g, before, after = self.g, known(self.before), known(self.after)
        layout = {"group": group, "strides": self.strides, "dilations": self.dilations}
        if (
            before is None
            or after is None
            or min(before) < 0
            or min(np.add(after, self.strides)) <= 0
        ):
            return self.fit(g.ConvTranspose(y, w, **layout))
        pads, missed = before + [max(n, 0) for n in after], [max(-n, 0) for n in after]
        return g.ConvTranspose(y, w, pads=pads, output_padding=missed, **layout)

    def fit(self, covered: Value) -> Value:
        """From the area that the windows cover to the image."""
        return pad_spatial(self.g, covered, -self.before, -self.after)
