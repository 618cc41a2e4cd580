"""The names of the drop-in modules, and `patch`."""

import pickle
import sys
from types import ModuleType

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

from fastconv import ndimage, signal
from fastconv.interop.scipy import patch, unpatch


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    unpatch()


def module_with(monkeypatch, name, source):
    module = ModuleType(name)
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, name, module)
    return module


@pytest.mark.parametrize(("ours", "theirs"), [(ndimage, scipy.ndimage), (signal, scipy.signal)])
def test_every_other_name_is_scipys_own(ours, theirs):
    assert set(dir(ours)) == set(ours.__all__) == set(theirs.__all__)
    assert all(getattr(ours, name) is getattr(theirs, name) for name in set(ours.__all__) - set(vars(ours)))
    assert not hasattr(ours, "no_such_filter")


def test_modules_imported_before_and_during_a_patch_follow_it(monkeypatch, filter_calls):
    original, x = scipy.ndimage.sobel, np.eye(9)
    early = module_with(monkeypatch, "early", "from scipy.ndimage import sobel as edges")
    with patch():
        late = module_with(
            monkeypatch,
            "late",
            "from scipy.ndimage import sobel as edges\nfrom fastconv.ndimage import sobel",
        )
        with patch():
            pass
        for function in (early.edges, late.edges, pickle.loads(pickle.dumps(scipy.ndimage.sobel))):
            assert np.array_equal(function(x), original(x))
    assert len(filter_calls) == 3
    assert early.edges is late.edges is scipy.ndimage.sobel is original
    assert late.sobel is ndimage.sobel


def test_a_patch_lasts_until_unpatch_or_an_error():
    original = scipy.signal.lfilter
    patch()
    with patch():
        pass
    assert scipy.signal.lfilter is not original
    unpatch()
    assert scipy.signal.lfilter is original
    with pytest.raises(RuntimeError, match="no filter weights"), patch():
        scipy.ndimage.convolve1d(np.ones(3), [])
    assert scipy.signal.lfilter is original


def test_small_calls_do_not_recurse(monkeypatch):
    monkeypatch.setattr(scipy.ndimage, "convolve", ndimage.convolve)
    with patch():
        assert scipy.ndimage.convolve([1, 2, 3], [1, 10], mode="constant").tolist() == [12, 23, 30]
        assert scipy.ndimage.grey_opening([1, 9, 1], 3).tolist() == [1, 1, 1]
        assert scipy.signal.convolve([1, 2], [1, 10]).tolist() == [1, 12, 20]


PIPELINES = {
    "gaussian": lambda ski, x: ski.filters.gaussian(np.dstack([x, x.T, x]), 2, channel_axis=-1),
    "sobel": lambda ski, x: ski.filters.sobel(x),
    "median": lambda ski, x: ski.filters.median(x, ski.morphology.disk(3)),
    "frangi": lambda ski, x: ski.filters.frangi(x, (1, 2)),
    "gabor": lambda ski, x: ski.filters.gabor(x, 0.3),
    "unsharp_mask": lambda ski, x: ski.filters.unsharp_mask(x),
    "threshold_local": lambda ski, x: ski.filters.threshold_local(x, 15, "mean"),
    "canny": lambda ski, x: ski.feature.canny(x, 1.5),
    "blob_log": lambda ski, x: ski.feature.blob_log(x, 1, 4, 3, 0.05),
    "corner_harris": lambda ski, x: ski.feature.corner_harris(x),
    "white_tophat": lambda ski, x: ski.morphology.white_tophat(x, ski.morphology.disk(4)),
    "ssim": lambda ski, x: ski.metrics.structural_similarity(x, x.T, data_range=255, full=True)[1],
    "resize": lambda ski, x: ski.transform.resize(x, (50, 60), anti_aliasing=True),
}


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize("name", PIPELINES)
def test_scikit_image_gives_the_same_bits(name, dtype, filter_calls):
    ski = pytest.importorskip("skimage")
    x = ski.data.camera()[::4, ::4].astype(dtype)
    expected = PIPELINES[name](ski, x)
    assert not filter_calls
    with patch():
        np.testing.assert_array_equal(PIPELINES[name](ski, x), expected)
    assert filter_calls


def test_a_restoration_agrees_to_rounding(conv_calls):
    ski = pytest.importorskip("skimage")
    arguments = ski.data.camera()[::4, ::4] / 255, np.full((5, 5), 1 / 25), 5
    expected = ski.restoration.richardson_lucy(*arguments)
    with patch():
        np.testing.assert_allclose(ski.restoration.richardson_lucy(*arguments), expected, 0, 1e-12)
    assert len(conv_calls) == 10
