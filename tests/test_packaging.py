import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed_and_every_linked_folder_is_mapped():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    links = [path for path in (ROOT / "hotstage").iterdir() if path.is_symlink()]
    found = {
        ".".join(init.parent.relative_to(ROOT).parts)
        for top in (ROOT / "hotstage", *links)
        for init in top.rglob("__init__.py")
    }
    assert set(setuptools["packages"]) == found
    mapped = {f"hotstage.{link.name}": link.resolve().name for link in links}
    assert setuptools["package-dir"] == {"hotstage": "hotstage", **mapped}


def test_a_users_own_router_file_shadows_nothing(tmp_path):
    (tmp_path / "router.py").write_text("raise SystemExit('the wrong router')")
    code = "import hotstage.router.control.core as core; print(callable(core.RouterCore))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"True\n"
