import pytest
import speed_up_skimage
from _support import ExampleError

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("skimage")

pytestmark = pytest.mark.examples


def test_nine_pipelines_are_compared_and_drawn(tmp_path, capsys):
    speed_up_skimage.main(["--side", "160", "--output", str(tmp_path / "sheet.png")])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if " within " in line][-1] == "Richardson-Lucy"
    assert Image.open(tmp_path / "sheet.png").size == (960, 1032)


def test_bad_files_are_refused(tmp_path):
    with pytest.raises(ExampleError, match="cannot read"):
        speed_up_skimage.main([str(tmp_path / "missing.png")])
    with pytest.raises(ExampleError, match="a folder that exists"):
        speed_up_skimage.main(["--output", str(tmp_path / "missing" / "sheet.png")])
