"""jit.load_inline and jit.load. PyTorch's headers take a minute, so these modules do without."""

import inspect
import subprocess
import sys
import time

import pytest
import torch.utils.cpp_extension

from support import environment, run, run_python
from warpsmith import jit
from warpsmith._native import toolchain
from warpsmith.jit import _extension_build
from warpsmith.jit._light_headers import lightened

pytestmark = pytest.mark.binding

MODULE = """#include <Python.h>
inline int& calls() { static int count = 0; return count; }
static PyObject* answer(PyObject*, PyObject*) { return PyLong_FromLong(ANSWER + calls()++); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "mine", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_mine() { return PyModule_Create(&module); }
"""


def inline(cpp, cuda=None, **options):
    return jit.load_inline("mine", cpp, cuda, no_implicit_headers=True, **options)


def answering(answer):
    return [f"#define ANSWER {answer}", MODULE]


@pytest.mark.parametrize("name", ["load_inline", "load"])
def test_it_takes_pytorchs_arguments(name):
    ours = inspect.signature(getattr(jit, name)).parameters
    theirs = inspect.signature(getattr(torch.utils.cpp_extension, name)).parameters
    assert set(theirs) <= set(ours)


def test_edited_source_loads_anew_in_the_same_process():
    first = inline(answering(10))
    assert first.answer() == 10
    with pytest.raises(jit.CompileError):
        inline(answering("oops"))
    assert inline(answering(20)).answer() == 20
    assert inline(answering(10)) is first and first.answer() == 11


def test_functions_are_bound_where_cuda_defines_them():
    source = """
        #include <pybind11/pybind11.h>
        #include "device/pack.cuh"
        __global__ void round(__half* x) { *x = warpsmith::from_float<__half>(1); }
        int width() { return warpsmith::kVectorWidth<__half> * SCALE; }"""
    for scale in (1, 2):
        module = inline(
            "",
            source,
            functions={"width": 'In "élements"'},
            with_pytorch_error_handling=False,
            gil_not_used=scale == 2,
            extra_cuda_cflags=[f"-DSCALE={scale} -arch=sm_75"],
        )
        assert module.width() == 8 * scale and 'In "élements"' in module.width.__doc__


@pytest.mark.parametrize(
    ("line", "is_lightened"),
    [
        ("#include <ATen/cuda/CUDAContext.h>\n#include <vector>\n#include <cuda_fp16.h>", True),
        ("#if __CUDA_ARCH__ >= 800  // as PyTorch does", True),
        ("PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}", False),
        ("py::object boxed(torch::Tensor x);", False),
        ("#if TORCH_VERSION_MAJOR >= 2", False),
        ('#include "mine.h"', False),
        ("#include MINE", False),
    ],
)
def test_which_cuda_source_is_spared_the_frontends_headers(line, is_lightened):
    expected = f"#include <torch/types.h>\n{line}" if is_lightened else None
    assert lightened(f"#include <torch/extension.h>\n{line}") == expected
    assert lightened(line) is None


def test_source_that_needs_those_headers_is_compiled_as_written(monkeypatch):
    monkeypatch.setattr(_extension_build, "lightened", lambda source: "#error too light")
    assert inline("", answering(33), extra_cuda_cflags=["-arch=sm_75"]).answer() == 33
    with pytest.raises(jit.CompileError, match="oops"):
        inline("", answering("oops"), extra_cuda_cflags=["-arch=sm_75"])


def test_files_are_rebuilt_when_a_header_changes_and_only_then(tmp_path, capsys):
    folder = tmp_path / "my prôject #1"
    folder.mkdir()
    source, header, kernel = folder / "main.cpp", folder / "an answer.h", folder / "kernel.cu"
    source.write_text(
        f'// café\n#include "an answer.h"\nint extra();\n{MODULE}', "utf-8-sig", newline="\r\n"
    )
    kernel.write_text(
        '// café\n#include "extra.h"\nint extra() { return EXTRA; }', "cp1252", newline="\r\n"
    )

    def after_writing(answer, extra):
        header.write_text(f"#define ANSWER {answer} + extra()")
        (folder / "extra.h").write_text(f"#define EXTRA {extra}")
        module = jit.load("mine", [source, kernel], extra_cuda_cflags=["-arch=sm_75"])
        return module.answer(), "building" in capsys.readouterr().err

    assert after_writing(100, 0) == (100, True)
    assert after_writing(100, 0) == (101, False)
    assert after_writing(200, 0) == (200, True)
    assert after_writing(200, 50) == (250, True)


@pytest.mark.parametrize(
    ("start", "flags"),
    [
        ("#include <answer.h>", ["-isystem", "first", "-isystem", "second"]),
        ("#define NAME <answer.h>\n#include NAME", ["-Ifirst", "-Isecond"]),
        ("", ["-Wp,-Ifirst,-Isecond", "-include", "answer.h"]),
    ],
)
def test_a_header_that_is_edited_or_hidden_is_read_again(start, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uncounted = MODULE.replace(" + calls()++", "")
    for folder, answer in (("second", 10), ("second", 20), ("first", 30)):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "answer.h").write_text(f"#define ANSWER {answer}")
        assert inline(f"{start}\n{uncounted}", extra_cflags=flags).answer() == answer


def test_a_changed_static_library_is_linked_again(tmp_path):
    for answer in (10, 20):
        (tmp_path / "x.cpp").write_text(f"int linked() {{ return {answer}; }}")
        run("sh", "-c", "c++ -fPIC -c x.cpp && ar rcs libx.a x.o", cwd=tmp_path)
        source = ["int linked();", *answering("linked()")]
        assert inline(source, extra_ldflags=[f"-L{tmp_path}", "-lx"]).answer() == answer


@pytest.mark.parametrize(
    ("cpp", "cuda", "message"),
    [
        (
            ["int a;", "\ufeff\r\nint b = missing; // é"],
            None,
            r"cpp_sources\[1\], line 2: .*missing.*\n +2 \| int b",
        ),
        (
            "",
            "\n\n__global__ void k() { y = 1; }",
            r'cuda_sources, line 3: identifier "y" is undefined\n',
        ),
        ("#include <nothing.h>", None, "cpp_sources, line 1: nothing.h: No such file"),
        (
            "#include <algorithm>\nstruct S {};\nS s = std::max(S{}, S{});",
            None,
            r"reached from cpp_sources, line 3",
        ),
        (
            ["int lost(float);", *answering("lost(1)")],
            None,
            r"`lost\(float\)` is declared, but not defined",
        ),
    ],
    ids=range(5),
)
def test_an_error_shows_the_users_line(cpp, cuda, message):
    with pytest.raises(jit.CompileError, match=message) as caught:
        inline(cpp, cuda)
    assert len(str(caught.value).splitlines()) < 7


def test_the_flags_that_it_adds(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0+PTX")
    for debug, flag in ((False, " -lineinfo "), (True, " -G ")):
        inline(
            answering(1),
            "__global__ void k() {}",
            debug=debug,
            verbose=True,
            build_directory=tmp_path,
        )
        printed = capsys.readouterr().err
        assert (
            flag in printed and "code=sm_90a -gencode=arch=compute_90,code=compute_90 " in printed
        )
    # Where a debugger will look for it.
    assert {file.read_text() for file in tmp_path.glob("jit/*/cuda_sources.cu")} == {
        "__global__ void k() {}"
    }


def test_a_second_library_of_one_namespace_is_an_error_and_no_crash():
    def library(name):
        definition = f'TORCH_LIBRARY(users_own, m) {{ m.def("{name}() -> ()"); }}'
        return inline(["#include <torch/library.h>", definition], is_python_module=False)

    assert library("first") == library("first") and torch.ops.users_own.first
    with pytest.raises(RuntimeError, match=r"another TORCH_LIBRARY\(users_own\)"):
        library("second")


def test_a_killed_build_then_racing_ones_then_a_load_with_no_compiler(tmp_path):
    script = f"""
from warpsmith import jit
print(jit.load_inline("mine", {answering(7)!r}, "//", no_implicit_headers=True).answer())
"""

    def start():
        variables = environment(WARPSMITH_CACHE_DIR=tmp_path, TORCH_CUDA_ARCH_LIST="7.5")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([sys.executable, "-c", script], env=variables, text=True, **pipes)

    with start() as victim:
        while not list(tmp_path.glob("jit/*/work/unit0.cu")):
            assert victim.poll() is None
            time.sleep(0.02)
        victim.kill()
    outputs = [process.communicate(timeout=300)[0] for process in [start() for _ in range(3)]]
    assert all(output.endswith("7\n") for output in outputs)
    assert sum("building mine" in output for output in outputs) == 1
    cached = run_python(script, WARPSMITH_CACHE_DIR=tmp_path, TORCH_CUDA_ARCH_LIST="7.5", PATH="")
    assert (cached.stdout, cached.stderr) == ("7\n", "")


def test_bad_arguments(tmp_path, monkeypatch):
    for call, error, message in [
        (lambda: jit.load_inline("my-op", "int a;"), ValueError, "wanted a C identifier"),
        (lambda: jit.load_inline("mine", ""), ValueError, "has no source"),
        (lambda: jit.load_inline("mine", [tmp_path]), TypeError, r"use jit\.load"),
        (lambda: jit.load("mine", tmp_path / "no.cu"), FileNotFoundError, r"no\.cu"),
        (lambda: jit.load("mine", [], is_standalone=True), ValueError, "`is_standalone`"),
    ]:
        with pytest.raises(error, match=message):
            call()
    monkeypatch.setenv("CUDACXX", "/no/such/nvcc")
    with pytest.raises(toolchain.UnavailableError, match="nvcc was not found"):
        inline("", "int a;")


def test_msvcs_list_of_the_files_that_it_read(tmp_path):
    header, listing = tmp_path / "my header.h", tmp_path / "unit.d"
    header.touch()
    listing.write_text(f'{{"Version": "1.2", "Data": {{"Includes": ["{header}"]}}}}')
    assert _extension_build.files_read(listing) == [header]
