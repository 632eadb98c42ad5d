"""The package as a stranger gets it. The slow tests install it into new environments, which needs PyPI."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from latentgrm import shipped
from tests.vllm_engine.harness import ENV_SCRIPT

ROOT = Path(__file__).parents[1]
PACKAGES = ("latentgrm", "vllm_patch")
STAGES = ("verdict_only", "explicit", "stage1", "anchor", "stage2", "interpreter")
SHORT_DEMO = " ".join(
    ["--data.generated 40 --judge.max_steps 24 --stage1.min_distinct_tokens 0 --stage2.eval_steps 2"]
    + [f"--{stage}.max_steps 2" for stage in STAGES]
)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def share_bytecode(site):
    """Compiling torch and vLLM anew takes minutes. Python ignores the bytecode of a file that differs."""
    own = Path(sysconfig.get_path("purelib"))
    for folder in own.rglob("__pycache__"):
        if (target := site / folder.relative_to(own)).parent.is_dir():
            with suppress(OSError):
                shutil.copytree(folder, target, copy_function=os.link)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that what either one lacks shows."""
    folder = tmp_path_factory.mktemp("dist")
    build = (sys.executable, "-m", "hatchling", "build", "--directory", folder, "--target")
    run(*build, "sdist", cwd=ROOT)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder / "source", filter="data")
    run(*build, "wheel", cwd=next((folder / "source").iterdir()))
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_packages_and_every_recipe(wheel):
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*"))
    own = {path.relative_to(ROOT).as_posix() for path in paths if path.is_file() and path.suffix != ".pyc"}
    recipes = {f"latentgrm/recipes/{path.relative_to(shipped.FOLDER)}" for path in shipped.files().values()}
    names = set(zipfile.ZipFile(wheel).namelist())
    metadata = {name for name in names if ".dist-info/" in name}
    assert names - metadata == own | recipes
    assert {"latentgrm/py.typed", "latentgrm/recipes/accelerate/ddp.yaml"} <= names
    assert {"LICENSE", "entry_points.txt"} <= {Path(name).name for name in metadata}


def test_recipes_are_found_inside_the_wheel(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    code = "from latentgrm import shipped; print(shipped.find_recipe('demo'))"
    found = Path(run(sys.executable, "-c", code, cwd=tmp_path).strip())
    assert found == tmp_path / "latentgrm" / "recipes" / "demo.yaml"
    assert found.read_text() == (ROOT / "recipes" / "demo.yaml").read_text()


@pytest.mark.parametrize(
    ("folder", "extra"), [("latentgrm", None), ("recipes", None), ("vllm_patch", "vllm")]
)
def test_every_imported_library_is_declared(folder, extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"].get(extra, [])
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in requirements}
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    asked_for_by_the_user = {"vllm", "wandb"}  # Imported only behind `backend` and `report_to`.
    libraries = imported - sys.stdlib_module_names - set(PACKAGES) - asked_for_by_the_user
    distributions = {"yaml": "pyyaml", "sklearn": "scikit_learn"}
    assert {distributions.get(name, name) for name in libraries} - declared == set()


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["", "[vllm]"], ids=["plain", "vllm"])
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_new_environment_trains_the_demo_and_judges(wheel, tmp_path, origin, extra):
    """With the newest versions that pyproject.toml allows. The git URL gives the last commit.

    `LATENTGRM_DEMO_ARGS` replaces the overrides that shorten the demo: set it empty for the full one.
    """
    uv, scripts = (
        shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}"),
        tmp_path / "env/bin",
    )
    source = wheel.as_uri() if origin == "wheel" else f"git+{ROOT.as_uri()}"
    run(uv, "venv", "--python", sys.executable, tmp_path / "env")
    run(uv, "pip", "install", "--python", scripts / "python", f"latentgrm{extra} @ {source}", cwd=tmp_path)
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    assert (site / "vllm").exists() == bool(extra)
    share_bytecode(site)

    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    here = {"cwd": tmp_path, "env": variables}
    train = (
        scripts / "latentgrm",
        "train",
        "demo",
        *os.environ.get("LATENTGRM_DEMO_ARGS", SHORT_DEMO).split(),
    )
    refused = subprocess.run(train, capture_output=True, text=True, **here)
    assert refused.returncode == 2 and "python -m spacy download en_core_web_sm" in refused.stderr
    assert not (tmp_path / "runs").exists()

    for part in Path(sysconfig.get_path("purelib")).glob("en_core_web_sm*"):  # In place of that download.
        (site / part.name).symlink_to(part)
    run(*train, **here)
    (tmp_path / "pairs.jsonl").write_text(run(scripts / "latentgrm", "sample-data", "--count", "3", **here))
    judge = (scripts / "latentgrm", "judge", "runs/demo/judge", "pairs.jsonl")
    verdicts = [json.loads(line)["p_a"] for line in run(*judge, **here).splitlines()]
    assert len(verdicts) == 3 and all(0 <= p_a <= 1 for p_a in verdicts)

    on_vllm = (*judge, "--backend", "vllm")
    if not extra:
        refused = subprocess.run(on_vllm, capture_output=True, text=True, **here)
        assert refused.returncode == 2 and "vLLM is not installed" in refused.stderr
        return
    lines = run("bash", "-c", 'source "$0" && exec "$@"', ENV_SCRIPT, *on_vllm, **here).splitlines()
    assert [json.loads(line)["p_a"] for line in lines] == pytest.approx(verdicts, abs=1e-3)
