"""HDBSCAN's minimum spanning tree on the CPU. On a GPU, cuML builds it."""

import numpy as np

from gpumeth_kernels.dsl import cpu_kernel, f32, u64

_VECTOR_WIDTH = 512  # points whose sums fit in the L1 cache
_AXES_PER_PASS = 5  # accumulated per load and store of those sums


@cpu_kernel
def _run_prim(
    points: np.ndarray,
    core_distances: np.ndarray,
    scratch: np.ndarray,
    labels: np.ndarray,
    out: np.ndarray,
) -> None:
    """Run Prim's algorithm on `points` (dimensions by points).

    Each point added to the tree is swapped behind the `remaining` points.
    """
    min_distances, squared_distances, point_ids, sources = (
        scratch[0],
        scratch[1],
        labels[0],
        labels[1],
    )
    last_added = 0
    for remaining in range(len(core_distances) - 1, 0, -1):
        for row in (min_distances, core_distances):
            row[last_added], row[remaining] = row[remaining], row[last_added]
        for ids in (point_ids, sources):
            ids[last_added], ids[remaining] = ids[remaining], ids[last_added]
        for axis in points:
            axis[last_added], axis[remaining] = axis[remaining], axis[last_added]
        for start in range(0, remaining, _VECTOR_WIDTH):
            stop = start + _VECTOR_WIDTH if start + _VECTOR_WIDTH < remaining else remaining
            tile_distances = squared_distances[: stop - start]
            tile_distances[:] = 0
            for first_axis in range(0, len(points), _AXES_PER_PASS):
                coordinates = points[first_axis : first_axis + _AXES_PER_PASS]
                origin = (
                    coordinates[0, remaining],
                    coordinates[1, remaining],
                    coordinates[2, remaining],
                    coordinates[3, remaining],
                    coordinates[4, remaining],
                )
                for j in range(len(tile_distances)):
                    total = tile_distances[j]
                    for axis in range(_AXES_PER_PASS):
                        difference = points[u64(first_axis + axis), u64(start + j)] - origin[axis]
                        total += difference * difference
                    tile_distances[j] = total
            core_distance, point_id = core_distances[remaining], point_ids[remaining]
            tile_cores, tile_minima, tile_sources = (
                core_distances[start:stop],
                min_distances[start:stop],
                sources[start:stop],
            )
            for j in range(len(tile_distances)):
                reachability = (
                    tile_distances[j] if tile_distances[j] > core_distance else core_distance
                )
                reachability = reachability if reachability > tile_cores[j] else tile_cores[j]
                tile_sources[j] = point_id if reachability < tile_minima[j] else tile_sources[j]
                tile_minima[j] = reachability if reachability < tile_minima[j] else tile_minima[j]
        min_distance = f32(np.inf)
        for j in range(remaining):
            if min_distances[j] < min_distance or (
                min_distances[j] == min_distance and point_ids[j] < point_ids[last_added]
            ):
                min_distance, last_added = min_distances[j], j
        out[0, remaining - 1], out[1, remaining - 1], out[2, remaining - 1] = (
            sources[last_added],
            point_ids[last_added],
            min_distance,
        )


def build_reachability_tree(
    points: np.ndarray, core_distances: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return both endpoints and the length of each edge of a minimum spanning tree.

    No edge is shorter than the `core_distances` of its endpoints.
    """
    point_count = len(points)
    scratch = np.full((2, point_count), np.inf, np.float32)
    labels = np.tile(np.arange(point_count, dtype=np.int32), (2, 1))
    out = np.empty((3, point_count - 1))
    padded_axis_count = -(-points.shape[1] // _AXES_PER_PASS) * _AXES_PER_PASS
    axes = np.zeros((padded_axis_count, point_count), np.float32)
    axes[: points.shape[1]] = points.T
    _run_prim(axes, (core_distances**2).astype(f32), scratch, labels, out)
    return out[0].astype(np.int32), out[1].astype(np.int32), np.sqrt(out[2])
