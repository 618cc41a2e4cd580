"""Smooth a Zarr volume that is larger than the memory of the two Dask workers that filter it."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from _support import ExampleError, Floats, int_from, run

SAMPLE_CHUNKS = (8, 256, 512)
SAMPLE_SIDE = 512


def gaussian(sigma: float) -> Floats:
    """One 3-D filter that reaches two standard deviations, as ``(1, 1, depth, height, width)``."""
    reach = round(2 * sigma)
    line = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    cube = np.einsum("i,j,k", line, line, line)
    return np.asarray(cube / cube.sum(), np.float32)[None, None]


def write_sample(path: Path, depth: int) -> None:
    """A chequerboard of cubes."""
    import dask.array as da

    shape = (depth, SAMPLE_SIDE, SAMPLE_SIDE)
    z, y, x = (
        (1 - da.arange(size, chunks=chunk) // 20 % 2 * 2).astype(np.float32)
        for size, chunk in zip(shape, SAMPLE_CHUNKS, strict=True)
    )
    (z[:, None, None] * y[:, None] * x).to_zarr(path)


def open_volume(path: Path) -> Any:
    import dask.array as da
    import zarr

    try:
        volume = zarr.open_array(path, mode="r")
    except (OSError, ValueError) as error:
        raise ExampleError(f"cannot read {path} as a Zarr array: {error}") from error
    if volume.ndim != 3 or volume.dtype.kind not in "iuf" or not volume.size:
        raise ExampleError(f"{path} must hold a 3-D array of real numbers, not {volume.dtype} {volume.shape}")
    return da.from_zarr(volume)


def smooth(volume: Any, sigma: float) -> Any:
    from fastconv.interop.dask import conv

    return conv(volume[None], gaussian(sigma), padding="same", padding_mode="symmetric", dtype=np.float32)[0]


def local_cluster(memory_limit: int) -> Any:
    """Two worker processes that listen on this machine only."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("volume", nargs="?", type=Path, help="a 3-D Zarr array; default: a chequerboard")
    parser.add_argument("--output", type=Path, help="a new Zarr array; default: a temporary one")
    parser.add_argument("--sigma", type=float, default=1.0, help="in cells (default: %(default)s)")
    parser.add_argument(
        "--memory", type=int_from(300), default=400, help="MB per worker (default: %(default)s)"
    )
    parser.add_argument("--depth", type=int_from(1), default=1024, help="of the chequerboard")
    options = parser.parse_args(arguments)
    if not 0 < options.sigma <= 16:
        parser.error(f"--sigma must be above 0 and at most 16, got {options.sigma}")
    output, source = options.output, options.volume
    if output and (output.exists() or not output.parent.is_dir()):
        raise ExampleError(f"--output must be a new name in a folder that exists, got {output}")
    volume = open_volume(source) if source else None

    from distributed import Client

    with (
        tempfile.TemporaryDirectory(dir=output and output.parent) as scratch,
        local_cluster(options.memory * 10**6) as cluster,
        Client(cluster),
    ):
        if volume is None:
            write_sample(source := Path(scratch, "sample.zarr"), options.depth)
            volume = open_volume(source)
        print(f"filtering {volume.nbytes / 1e6:.0f} MB on 2 workers of {options.memory} MB each")
        smooth(volume, options.sigma).to_zarr(result := Path(scratch, "smooth.zarr"))
        if output:
            result.rename(output)  # so that an interrupted run leaves nothing half written
    print(f"wrote {output}" if output else "done; pass --output to keep the result")


if __name__ == "__main__":
    run(main)
