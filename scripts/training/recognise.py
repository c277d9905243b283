"""Tells which scene a picture shows, with NumPy alone."""

import numpy as np

from training.language import COLOURS, Scene


def _nearest_colour(rgb: np.ndarray) -> str:
    return min(COLOURS, key=lambda name: float(np.linalg.norm(rgb - COLOURS[name])))


def _ideal_shapes(inside: np.ndarray) -> dict[str, np.ndarray]:
    """Each shape, with the same area and centroid as `inside`."""
    rows, columns = np.mgrid[: len(inside), : inside.shape[1]]
    y, x, area = rows - rows[inside].mean(), columns - columns[inside].mean(), inside.sum()
    apex = -2 / 3 * np.sqrt(2 * area)  # the triangle is as wide as it is high
    return {
        "circle": np.hypot(x, y) <= np.sqrt(area / np.pi),
        "square": np.maximum(abs(x), abs(y)) <= np.sqrt(area) / 2,
        "triangle": (abs(x) <= (y - apex) / 2) & (y <= -apex / 2),
    }


def recognise(pixels: np.ndarray) -> tuple[Scene | None, float]:
    """The scene, and the intersection over union of the figure and its ideal shape."""
    rgb = pixels[..., :3].astype(np.float64)
    ground = np.median(np.concatenate([rgb[0], rgb[-1], rgb[:, 0], rgb[:, -1]]), axis=0)
    contrast = np.linalg.norm(rgb - ground, axis=-1)
    inside = contrast > max(np.quantile(contrast, 0.97) / 2, 20)
    if not inside.any():
        return None, 0.0
    overlaps = {
        shape: float((ideal & inside).sum() / (ideal | inside).sum())
        for shape, ideal in _ideal_shapes(inside).items()
    }
    shape = max(overlaps, key=overlaps.__getitem__)
    colour = _nearest_colour(np.median(rgb[inside], axis=0))
    return Scene(shape, colour, _nearest_colour(ground)), overlaps[shape]
