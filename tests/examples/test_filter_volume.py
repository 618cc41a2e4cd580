import filter_volume
import numpy as np
import pytest
import scipy.ndimage
from _support import ExampleError

zarr = pytest.importorskip("zarr")
pytest.importorskip("distributed")

pytestmark = pytest.mark.examples


def test_a_volume_larger_than_both_workers_memory_is_smoothed(tmp_path, capsys):
    output = tmp_path / "smooth.zarr"
    filter_volume.main(["--depth", "640", "--memory", "320", "--output", str(output)])
    assert "filtering 671 MB on 2 workers of 320 MB each" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [output]
    signs = 1.0 - np.arange(640) // 20 % 2 * 2
    deep, wide = (scipy.ndimage.gaussian_filter1d(signs[:size], 1, radius=2) for size in (640, 512))
    # This part crosses every face between chunks along the first two axes, and the edges where they meet.
    expected = np.einsum("i,j,k", deep, wide[250:265], wide[:45])
    np.testing.assert_allclose(zarr.open_array(output, mode="r")[:, 250:265, :45], expected, atol=1e-5)


def test_bad_files_are_refused_before_a_cluster_starts(tmp_path):
    zarr.save_array(tmp_path / "flat.zarr", np.ones((4, 4)))
    for arguments, message in [
        ([str(tmp_path / "missing.zarr")], "cannot read"),
        ([str(tmp_path / "flat.zarr")], "must hold a 3-D array"),
        (["--output", str(tmp_path / "flat.zarr")], "must be a new name"),
    ]:
        with pytest.raises(ExampleError, match=message):
            filter_volume.main(arguments)
