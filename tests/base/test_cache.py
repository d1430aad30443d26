import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from qcandle.base import cache


def test_the_folder_is_where_the_first_release_had_it(monkeypatch):
    monkeypatch.delenv("QCANDLE_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    parents = {"win32": os.environ.get("LOCALAPPDATA"), "darwin": Path.home() / "Library/Caches"}
    assert cache.folder() == Path(parents.get(sys.platform, Path.home() / ".cache"), "qcandle")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no XDG_CACHE_HOME")
def test_xdg_moves_the_folder_unless_macos_has_one(monkeypatch, tmp_path):
    monkeypatch.delenv("QCANDLE_CACHE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setattr(cache, "sys", SimpleNamespace(platform="darwin"))
    assert cache.folder() == tmp_path / "xdg/qcandle"
    (tmp_path / "Library/Caches/qcandle").mkdir(parents=True)
    assert cache.folder() == tmp_path / "Library/Caches/qcandle"
