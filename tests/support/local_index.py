"""A package index in a folder, so that the real pip and uv run without a network."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

import pytest


def isolate(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Hide this machine's settings, and make an empty index in `folder` the default one."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV"))]:
        monkeypatch.delenv(name)
    (folder / "empty").mkdir()
    (folder / "uv").mkdir()
    empty = (folder / "empty").as_uri()
    (folder / "uv/uv.toml").write_text(f'index-url = "{empty}"\n')
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(folder))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", empty)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")


def publish(
    index: Path, name: str, version: str, files: dict[str, str], metadata: Iterable[str] = ()
) -> Path:
    """Add a wheel to the index. `metadata` holds more lines for its METADATA."""
    folder, info = index / name.replace("_", "-"), f"{name}-{version}.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]
        wheel.writestr(f"{info}/METADATA", "\n".join(lines))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    links = [f'<a href="{file.name}">{file.name}</a>' for file in folder.glob("*.whl")]
    (folder / "index.html").write_text("\n".join(["<!DOCTYPE html>", *links]))
    return path
