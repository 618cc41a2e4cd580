import classify_photo
import numpy as np
import pytest
from _support import ExampleError, hub_file
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.examples
Image = pytest.importorskip("PIL.Image")
safetensors = pytest.importorskip("safetensors.numpy")
pytest.importorskip("huggingface_hub")
pytest.importorskip("skimage")


@pytest.fixture(scope="module")
def weights():
    return hub_file(classify_photo.MODEL, "model.safetensors")


@pytest.fixture(scope="module")
def cat():
    with Image.open(classify_photo.sample_photo()) as image:
        return Image.fromarray(np.asarray(image))


@pytest.fixture
def load(tmp_path):
    def save_and_load(image, suffix="png", **options):
        image.save(tmp_path / f"photo.{suffix}", **options)
        return classify_photo.load_photo(tmp_path / f"photo.{suffix}")

    return save_and_load


def pytorch_logits(path, images):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    tensors = {name: torch.tensor(array) for name, array in safetensors.load_file(path).items()}

    def layer(x, conv, norm, stride, padding):
        x = functional.conv2d(x, tensors[f"{conv}.weight"], stride=stride, padding=padding)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(tensors[f"{norm}.{part}"] for part in parts))

    x = layer(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2, 3).relu()
    x = functional.max_pool2d(x, 3, 2, 1)
    for stage, index in np.ndindex(4, 2):
        block = f"layer{stage + 1}.{index}"
        halves = f"{block}.downsample.0.weight" in tensors
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1, 1).relu()
        y = layer(y, f"{block}.conv2", f"{block}.bn2", 1, 1)
        x = (y + (layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2, 0) if halves else x)).relu()
    return functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"]).numpy()


def test_logits_agree_with_pytorch(weights, cat, load):
    image = load(cat)
    images = np.stack([image, image[::-1]])
    assert_allclose(
        classify_photo.ResNet18(weights)(images), pytorch_logits(weights, images), rtol=0, atol=1e-3
    )


def test_the_cat_is_an_egyptian_cat(weights, capsys):
    classify_photo.main([str(classify_photo.sample_photo()), "--weights", str(weights), "--top", "1"])
    name, best = capsys.readouterr().out.splitlines()
    probability, label, meaning = best.split(maxsplit=2)
    assert (name, label, meaning) == ("chelsea.png", "285", "Egyptian cat")
    assert float(probability) == pytest.approx(0.97, abs=0.01)


def test_the_cat_is_still_named_in_int8(weights, capsys):
    classify_photo.main(["--int8", "--weights", str(weights), "--top", "1"])
    probability, label, meaning = capsys.readouterr().out.splitlines()[1].split(maxsplit=2)
    assert (label, meaning) == ("285", "Egyptian cat")
    assert float(probability) > 0.5


@pytest.mark.parametrize(
    ("orientation", "turn"), [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")]
)
def test_photos_are_turned_upright(cat, load, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_array_equal(load(cat.transpose(Image.Transpose[turn]), exif=exif), load(cat))


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGBA", "png"), ("P", "gif"), ("CMYK", "jpg"), ("YCbCr", "jpg"), ("LAB", "tiff")]
)
def test_colour_modes_give_nearly_the_same_image(cat, load, mode, suffix):
    assert np.abs(load(cat.convert(mode), suffix) - load(cat)).mean() < 0.15


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [("u2", 65535, "png"), (">u2", 65535, "tiff"), ("i4", 255, "tiff"), ("f4", 1, "tiff")],
)
def test_deep_grey_is_rescaled_and_not_clipped(cat, load, dtype, white, suffix):
    grey = cat.convert("L")
    deep = (np.asarray(grey) * (white / 255)).astype(dtype)
    assert_array_equal(load(Image.fromarray(deep), suffix), load(grey))


@pytest.mark.parametrize(("mode", "colour"), [("RGBA", (9, 9, 9, 0)), ("LA", (9, 0)), ("1", 1)])
@pytest.mark.parametrize("size", [(1, 1), (5000, 2)])
def test_transparent_is_white_at_any_size(load, mode, colour, size):
    white = np.broadcast_to((1 - classify_photo.MEAN) / classify_photo.DEVIATION, (224, 224, 3))
    assert_array_equal(load(Image.new(mode, size, colour)), white, strict=True)


@pytest.mark.parametrize("kept", [None, 0, 20, 5000])
def test_a_missing_or_cut_photo_is_named(tmp_path, kept):
    path = tmp_path / "broken.png"
    if kept is not None:
        path.write_bytes(classify_photo.sample_photo().read_bytes()[:kept])
    with pytest.raises(ExampleError, match=r"cannot read .*broken\.png as a photo"):
        classify_photo.main([str(path)])
