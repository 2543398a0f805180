"""Real installs, each used from outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from support import ROOT, cuobjdump, environment, run, run_python
from warpsmith._native import cache, loader, toolchain
from warpsmith.specs import FAMILIES

pytestmark = pytest.mark.install

NO_NVCC = {"CUDACXX": "/no/such/nvcc"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "TORCH_CUDA_ARCH_LIST": None}
REPORT = """
    import json, torch, warpsmith as ws
    from warpsmith._native import loader
    {before}
    assert ws.softmax(torch.zeros(4)).tolist() == [0.25] * 4
    loaded = {load} and loader.load() is not None
    if loaded and torch.cuda.is_available():
        with ws.backend("native"):
            assert ws.sum(torch.ones(5, device="cuda")) == 5
    print(json.dumps({{**ws.status(), "file": ws.__file__, "loaded": loaded, "why": loader.error}}))
"""


def copy_project(target, *, kernels=True):
    """Without `kernels` only the runtime is left, which builds in seconds."""
    ignore = shutil.ignore_patterns("__pycache__", "*.egg-info", "_built")
    shutil.copytree(
        ROOT / "csrc",
        target / "csrc",
        ignore=shutil.ignore_patterns(*([] if kernels else [*FAMILIES, "quantized"])),
    )
    shutil.copytree(ROOT / "python", target / "python", ignore=ignore)
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, target)
    return target


def pip(*arguments, **options):
    return run(sys.executable, "-m", "pip", *arguments, "--no-deps", PYTHONPATH=None, **options)


def report_from(site, *, load=False, before="", **env):
    script = REPORT.format(load=load, before=before)
    own_cache = site.with_name("the caché")
    finished = run_python(
        script, cwd=site.parent, PYTHONPATH=site, WARPSMITH_CACHE_DIR=own_cache, **env
    )
    report = SimpleNamespace(**json.loads(finished.stdout), messages=finished.stderr)
    assert report.file.startswith(str(site))
    return report


def sdist_of(project):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", cwd=project, PYTHONPATH=None)
    return next((project / "dist").glob("*.tar.gz"))


@pytest.fixture(scope="module")
def _index(tmp_path_factory):
    """Build isolation downloads the build requirements."""
    command = [sys.executable, "-m", "pip", "download", "--retries=0", "--timeout=10", "ninja"]
    if subprocess.run(
        command,
        cwd=tmp_path_factory.mktemp("pip"),
        capture_output=True,
        env=environment(),
        check=False,
    ).returncode:
        pytest.skip("needs a package index")


@pytest.mark.usefixtures("_index")
@pytest.mark.parametrize("source", ["folder", "sdist", "git"])
def test_without_nvcc(tmp_path, source):
    project = copy_project(tmp_path / "my projéct")
    if source == "sdist":
        project = sdist_of(project)
    elif source == "git":
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add everything"]):
            run("git", *command, cwd=project)
        project = f"git+{project.as_uri()}"
    site = tmp_path / "site"
    pip("install", "--target", site, project, **NO_NVCC)
    report = report_from(site, **NO_NVCC)
    assert not report.native
    assert "nvcc was not found" in report.error
    assert (site / "warpsmith/csrc/CMakeLists.txt").is_file()
    assert run(site / "bin/warpsmith", "--version", PYTHONPATH=site).stdout.startswith(
        "warpsmith 0."
    )


def test_requiring_cuda_without_nvcc_fails(tmp_path):
    project = copy_project(tmp_path / "project")
    failed = pip(
        "wheel",
        "--no-build-isolation",
        project,
        cwd=tmp_path,
        code=1,
        WARPSMITH_REQUIRE_CUDA="1",
        **NO_NVCC,
    )
    assert "nvcc was not found" in failed.stderr


@pytest.mark.binding
@pytest.mark.usefixtures("_index")
def test_with_nvcc_but_no_gpu_and_no_pytorch(tmp_path):
    site = tmp_path / "site"
    pip("install", "--target", site, copy_project(tmp_path / "project", kernels=False), **NO_GPU)
    assert report_from(site, **NO_GPU).architectures == ["7.5", "8.0", "9.0a+PTX"]
    assert not list(site.rglob("_warpsmith_binding.so"))


@pytest.mark.binding
def test_a_compile_error_fails_the_install(tmp_path):
    project = copy_project(tmp_path / "project", kernels=False)
    (project / "csrc/kernels/broken.cu").write_text("int broken = undeclared_name;\n")
    failed = pip("wheel", "--no-build-isolation", project, cwd=tmp_path, code=1)
    assert "undeclared_name" in failed.stderr


@pytest.mark.binding
def test_what_causes_a_rebuild(tmp_path):
    project = copy_project(tmp_path / "project", kernels=False)
    script = """
        from warpsmith._native import loader, sources
        from warpsmith._native.errors import BuildError

        first = loader._build_library()
        header = sources.CSRC / "core" / "status.h"
        text = header.read_text()
        header.write_text(text)
        assert loader.find_library() == first

        header.write_text(text + "undeclared_name broken;")
        assert loader.find_library() is None
        try:
            loader._build_library()
        except BuildError as error:
            print("undeclared_name" in str(error))

        header.write_text(text + "// corrected")
        print(loader._build_library() == loader.find_library() != first)
    """
    finished = run_python(
        script,
        PYTHONPATH=project / "python",
        WARPSMITH_CACHE_DIR=tmp_path / "cache",
        TORCH_CUDA_ARCH_LIST="8.0",
    )
    assert finished.stdout.split() == ["True", "True"]


@pytest.mark.binding
@pytest.mark.usefixtures("_index")
def test_a_release_wheel_needs_no_compiler(tmp_path):
    """It reuses this machine's builds, which a real release has for more GPUs and PyTorches."""
    built = ";".join(loader.find_library().manifest.architectures)
    options = ["--torch", "installed", "--architectures", built, "--cache", cache.roots()[0]]
    run(sys.executable, ROOT / "scripts/build_wheels.py", *options, "--output", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert "manylinux" in wheel.name
    pip("install", "--target", tmp_path / "site", wheel)
    # The same release of PyTorch, built for another CUDA.
    other = "torch.__version__ = str(torch.__version__).partition('+')[0] + '+cu999'"
    report = report_from(
        tmp_path / "site", load=True, before=other, PATH="", CXX="/no/c++", **NO_NVCC
    )
    assert report.loaded, report.why


def test_a_release_has_every_supported_pytorch(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from build_wheels import OLDEST_TORCH, releases_in

    listing = "torch (2.12.1)\nAvailable versions: 2.13.0rc1, 2.12.1, 2.11.0+cpu, 2.10.0, 2.9.1"
    assert releases_in(listing) == ["2.11.0", "2.12.1"]
    assert '"torch>={}.{}"'.format(*OLDEST_TORCH) in (ROOT / "pyproject.toml").read_text()


@pytest.mark.binding
@pytest.mark.xdist_group("wheel")
class TestWheelBuiltBesidePyTorch:
    @pytest.fixture(scope="class")
    def site(self, tmp_path_factory):
        """From the sdist, with no GPU in sight; installed elsewhere, read-only, and left alone."""
        folder = tmp_path_factory.mktemp("wheel")
        project = copy_project(folder / "my projéct")
        temporary = folder / "tempörary files"
        temporary.mkdir()
        settings = {**NO_GPU, "TORCH_CUDA_ARCH_LIST": "7.5+PTX;10.0;12.0"}
        if toolchain.find_nvcc().release >= (13,):
            settings["NVCC_APPEND_FLAGS"] = "--Ofast-compile=max"  # these kernels are never timed
        pip(
            "wheel",
            "--no-build-isolation",
            "--no-cache-dir",
            sdist_of(project),
            cwd=folder,
            TMPDIR=temporary,
            **settings,
        )
        shutil.rmtree(project)
        (wheel,) = folder.glob("*.whl")
        assert "linux" in wheel.name
        assert sum(name.endswith(".so") for name in zipfile.ZipFile(wheel).namelist()) == 2

        site = folder / "sité packages"
        pip("install", "--target", site, wheel)
        run("chmod", "-R", "a-w", site)
        installed = sorted(site.rglob("*.so"))
        yield site
        run("chmod", "-R", "u+w", site)
        assert sorted(site.rglob("*.so")) == installed

    def test_it_loads_with_no_compiler(self, site):
        report = report_from(site, load=True, PATH="", CXX="/no/such/c++", **NO_NVCC)
        assert report.loaded, report.why
        assert (report.nvcc, report.host_compiler) == (None, None)

    def test_each_architecture_has_the_same_kernels(self, site):
        """The host cannot launch one whose template arguments depend on the architecture."""
        (library,) = site.rglob("libwarpsmith_kernels.so")
        dumps = [
            cuobjdump(library, "--dump-elf-symbols", f"--gpu-architecture=sm_{number}")
            for number in (75, 100, 120)
        ]
        first, *others = (set(re.findall(r"ENTRY\s+(\S+)", dump)) for dump in dumps)
        assert len(first) > 500 and others == [first, first]

    def test_an_upgrade_with_no_compiler_falls_back(self, site):
        report = report_from(
            site, load=True, before="torch.__version__ = '98.0'", CXX="/no/such/c++"
        )
        assert not report.loaded
        assert "for PyTorch 98.0, but no C++ compiler" in report.why

    def test_an_upgrade_rebuilds_the_binding_once(self, site):
        reports = [
            report_from(site, load=True, before="torch.__version__ = '99.0'", **NO_NVCC)
            for _ in range(2)
        ]
        assert [report.loaded for report in reports] == [True, True], reports[0].why
        assert ["building the binding" in report.messages for report in reports] == [True, False]
