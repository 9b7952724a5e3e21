"""Each way to install gives an `unstall` whose demo runs outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.proxy import clean_environment

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A repository that holds the package as it is now, committed or not."""
    folder, git = tmp_path / "source", needs.program("git")
    shutil.copytree(ROOT / "proxy", folder / "proxy")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run(git, *arguments, cwd=folder, env=clean_environment(tmp_path))
    return folder


@pytest.mark.timeout(900)
@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_installed_demo_runs_outside_the_checkout(source, tmp_path, way):
    requirement = f"git+{source.as_uri()}"
    if way == "wheel":
        run(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", tmp_path / "dist", source)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    venv = tmp_path / "venv"
    run(UV, "venv", "--python", sys.executable, venv)
    run(UV, "pip", "install", "--python", venv, "--constraint", ROOT / "constraints.txt", requirement, cwd=tmp_path)
    shutil.rmtree(source)
    assert "rescued" in run(venv / "bin/unstall", "demo", cwd=tmp_path, env=clean_environment(tmp_path)).lower()
    packaged = {path.name for path in venv.glob("lib/*/site-packages/unstall/admin/**/*")}
    assert {path.name for path in (ROOT / "proxy/unstall/admin").rglob("*.html")} <= packaged
    options = run(venv / "bin/unstall", "mitmweb", "--options", cwd=tmp_path, env=clean_environment(tmp_path))
    assert "unstall_idle_timeout" in options
