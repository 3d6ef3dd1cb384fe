"""The packages that travel to a GPU machine with no network."""

import subprocess
import sys
import tarfile

import pytest

from hotstage.errors import SetupError
from hotstage.tools.gpu_check import bundle


def test_it_follows_extras_and_stops_at_what_the_machine_has():
    pins = bundle.pins_for(["ray[serve]", "torch", "colorama; sys_platform == 'win32'"])
    names = {pin.partition("==")[0] for pin in pins}
    assert {"ray", "fastapi", "pydantic-core", "httptools"} <= names
    assert not names & {"torch", "sympy", "numpy", "virtualenv", "distlib", "colorama"}
    assert "fastapi" not in " ".join(bundle.pins_for(["ray"]))


def test_the_repository_counts_towards_the_limit(tmp_path):
    def write(name, mebibytes):
        with (tmp_path / name).open("wb") as file:
            file.truncate(mebibytes * bundle.MIB)

    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text("bundle/\n")
    (tmp_path / "bundle").mkdir()
    write("bundle/packages", 50)
    write("source", 9)
    assert "come to 59.0 MiB" in bundle.check_size(tmp_path / "bundle", tmp_path)
    write("untracked", 1)
    with pytest.raises(SetupError, match="must stay under 60 MiB"):
        bundle.check_size(tmp_path / "bundle", tmp_path)


def test_a_bundle_unpacks_only_whole_and_on_its_own_python(tmp_path, monkeypatch):
    archive = tmp_path / bundle.ARCHIVE
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(__file__, arcname="module.py")
    monkeypatch.setattr(bundle, "PYTHON", "2.7")
    with pytest.raises(SetupError, match=r"for Python 2\.7"):
        bundle.unpack(tmp_path, tmp_path / "packages")

    monkeypatch.setattr(bundle, "PYTHON", "{}.{}".format(*sys.version_info))
    bundle.unpack(tmp_path, tmp_path / "packages")
    assert (tmp_path / "packages/module.py").is_file()
    archive.write_bytes(archive.read_bytes()[:500])
    with pytest.raises(SetupError, match="Run make gpu-bundle"):
        bundle.unpack(tmp_path, tmp_path / "again")
