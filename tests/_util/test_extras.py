import pytest

from kvcache import UnsupportedError
from kvcache._util.extras import require


def test_an_installed_module_is_returned():
    assert require("pytest", "test") is pytest


@pytest.mark.parametrize("folder", [False, True])
def test_a_missing_module_names_its_extra_even_beside_a_folder_of_its_name(
    folder, tmp_path, monkeypatch
):
    name = f"absent_{folder}"
    if folder:
        (tmp_path / name).mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UnsupportedError, match=rf"{name} is not installed.*'\.\[redis\]'"):
        require(name, "redis")
