"""jit.kernel: compiling, its errors, the checks before a launch, and the launch."""

import ctypes
import pickle
import threading

import pytest
import torch

import warpsmith as ws
from support import run_python
from warpsmith import jit
from warpsmith._native import sources
from warpsmith.jit import _nvrtc

pytestmark = pytest.mark.usefixtures("nvrtc")

SCALE = """
template <class T>
__global__ void scale(const T* __restrict__ x, T* out, float factor, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = T(float(x[i]) * factor);
}
"""
EVERY_TYPE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
enum class Mode : unsigned char { kFirst, kSecond };
struct Pair { int whole; double part; };
typedef size_t Count;
__global__ void record(double* out, bool a, int8_t b, uint16_t c, Count d, int64_t e, __half f,
                       __nv_bfloat16 g, double h, Mode i, Pair j, int2 k, const float* missing) {
  double all[] = {double(a), double(b), double(c), double(d), double(e), double(float(f)),
                  double(float(g)), h, double(int(i)), j.whole + j.part, double(k.x - k.y),
                  double(missing == nullptr)};
  for (int place = 0; place < 12; ++place) out[place] = all[place];
}
"""


class Pair(ctypes.Structure):
    _fields_ = (("whole", ctypes.c_int), ("part", ctypes.c_double))


def test_a_template_by_name(kernel_device):
    x = torch.arange(1000, device=kernel_device).half()
    out = torch.zeros_like(x)
    scale = jit.kernel(f"#include <cuda_fp16.h>\n{SCALE}", "scale<__half>")
    pickle.loads(pickle.dumps(scale))(x, out, 0.5, 1000, grid=4, block=256)
    assert torch.equal(out, x / 2)


def test_constants_may_have_any_name(kernel_device):
    source = "template <int Value> __global__ void k(int* out) { *out = Value + T; }"
    out = torch.zeros(1, dtype=torch.int32, device=kernel_device)
    jit.kernel(source, "k<N>", constants={"N": 40, "T": True})(out, grid=1, block=1)
    assert out.item() == 41


def test_every_type_of_argument_arrives(kernel_device):
    out = torch.zeros(12, dtype=torch.float64, device=kernel_device)
    values = [True, -128, 65535, 2**63, -(2**40), 0.25, -3, 1e300, 1]
    jit.kernel(EVERY_TYPE, "record")(out, *values, Pair(3, 0.5), (9, 2), None, grid=1, block=1)
    assert out.tolist() == [*values, 3.5, 7, 1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda x: {"x": x.double()},
            TypeError,
            "`x` has dtype torch.float64; wanted torch.float32",
        ),
        (lambda x: {"out": x.int()}, TypeError, "`out` has dtype torch.int32"),
        (lambda x: {"x": x.data_ptr()}, TypeError, "`x` is of type int; wanted a tensor"),
        (lambda x: {"x": x.to("meta")}, RuntimeError, "`x` is on meta"),
        (lambda x: {"x": x[::2]}, ValueError, r"`x` has shape \(4,\) and strides \(2,\)"),
        (lambda x: {"x": x.to_sparse()}, TypeError, "`x` is a special kind of tensor"),
        (lambda x: {"x": x._neg_view()}, ValueError, "`x` is negated"),
        (
            lambda x: {"n": 2**31},
            OverflowError,
            "`n` is 2147483648; wanted -2147483648 to 2147483647",
        ),
        (lambda x: {"n": 8.0}, TypeError, "`n` is of type float; wanted an integer"),
        (lambda x: {"factor": x}, TypeError, "`factor` is of type Tensor; wanted a number"),
        (lambda x: {"factor": 1e39}, OverflowError, "`factor` is 1e"),
        (
            lambda x: {"extra": 1},
            TypeError,
            r"scale<float>\(x, out, factor, n\)> takes 4 arguments; got 5",
        ),
        (lambda x: {"grid": -1}, ValueError, "`grid` is -1"),
        (lambda x: {"grid": (1, 65536)}, ValueError, "`grid` is"),
        (lambda x: {"grid": 8 / 4}, TypeError, "`grid` is 2.0; wanted an integer"),
        (lambda x: {"block": 0}, ValueError, "`block` is 0"),
        (lambda x: {"block": (64, 32)}, ValueError, "`block` has 2048 threads"),
        (lambda x: {"shared_memory": 1 << 20}, ValueError, "`shared_memory` is 1048576"),
    ],
)
def test_a_bad_argument_launches_nothing(change, error, message, kernel_device):
    x, out = torch.ones(8, device=kernel_device), torch.zeros(8, device=kernel_device)
    call = {"x": x, "out": out, "factor": 2, "n": 8, "grid": 1, "block": 8, "shared_memory": 0}
    call |= change(x)
    launch = {name: call.pop(name) for name in ("grid", "block", "shared_memory")}
    with pytest.raises(error, match=message):
        jit.kernel(SCALE, "scale<float>")(*call.values(), **launch)
    assert not out.any()


def test_alignment_strides_and_empty_grids(kernel_device):
    source = "__global__ void copy(const float4* x, float* out, int step) { out[step] = x->w; }"
    copy = jit.kernel(source, "copy")
    x, out = torch.arange(8.0, device=kernel_device), torch.zeros(4, device=kernel_device)
    with pytest.raises(ValueError, match="`x` begins 4 bytes past a boundary of 16"):
        copy(x[1:], out, 0, grid=1, block=1)
    copy(x, out, 0, grid=(5, 0), block=1)
    copy(x[4:], jit.strided(out[::2]), 2, grid=1, block=1)
    assert out.tolist() == [0, 0, 7, 0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_it_compiles_and_cannot_launch():
    scale = jit.kernel(SCALE, "scale<float>")
    with pytest.raises(RuntimeError, match="`x` is on cpu; wanted a tensor on a CUDA GPU"):
        scale(torch.ones(1), None, 1, 1, grid=1, block=1)
    with pytest.raises(ws.UnsupportedError, match="no GPU"):
        scale(None, None, 1, 1, grid=1, block=1)


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (
            "\n\n__global__ void k() { y = 1; }",
            "k",
            'source, line 3: identifier "y" is undefined\n +3 \\| __global__',
        ),
        ("\ufeff// é\r\n__global__ void k() {\r\n  y;\r\n}", "k", "source, line 3: "),
        ("// \0\n__global__ void k(flot x) {}", "k", r"line 2: [^\n]*flot[^\n]*\n[^\n]*$"),
        ("__global__ void k() {", "k", "Is a `}` or a `;` missing"),
        (SCALE, "scal", '`scal` does not name one kernel: identifier "scal" is undefined'),
        (SCALE, "scale", "with its namespace and template arguments"),
        ("__device__ void k() {}", "k", "`k` does not name one kernel"),
        ("#include <torch/extension.h>", "k", "use jit.load_inline"),
        (
            '#include "device/pack.cuh"\nstruct S {};\n'
            "__global__ void k() { warpsmith::from_float<S>(1); }",
            "k",
            r"numeric\.cuh, line [\s\S]*reached from source, line 3",
        ),
    ],
    ids=range(9),
)
def test_a_compile_error_is_short_and_shows_the_users_line(source, name, message):
    with pytest.raises(jit.CompileError, match=message) as caught:
        jit.kernel(source, name)
    assert len(str(caught.value).splitlines()) < 7 and "error" in caught.value.log


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_a_file_as_people_save_it(encoding, tmp_path, kernel_device):
    file = tmp_path / "my kérnel.cu"
    text = "// déjà vu\n#define TWO \\\n 2\n__global__ void k(int* out) { *out = TWO; } // end"
    file.write_text(text, encoding, newline="\r\n")
    out = torch.zeros(1, dtype=torch.int32, device=kernel_device)
    jit.kernel(file, "k")(out, grid=1, block=1)
    assert out.item() == 2


def test_only_a_change_of_contents_compiles_again(tmp_path, monkeypatch):
    builds, build = [], _nvrtc._build
    monkeypatch.setattr(_nvrtc, "_build", lambda *a: builds.append(1) or build(*a))
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/outer.h").write_text('#include "type.h"')
    header = tmp_path / "inner/type.h"

    def dtype_after(text):
        header.write_text(text)
        source = '#include "inner/outer.h"\n__global__ void k(T* x) {}'
        return jit.kernel(source, "k", include_paths=[tmp_path]).parameters[0].dtype, len(builds)

    assert dtype_after("using T = float;") == (torch.float32, 1)
    assert dtype_after("using T = float;") == (torch.float32, 1)
    with pytest.raises(jit.CompileError, match=r"type\.h, line 1"):
        dtype_after("using T = flot;")
    assert dtype_after("using T = short;") == (torch.int16, 3)


def test_a_file_in_utf_16_is_named_as_such(tmp_path):
    (tmp_path / "k.cu").write_text("__global__ void k() {}", "utf-16")
    with pytest.raises(jit.CompileError, match="Save it as UTF-8"):
        jit.kernel(tmp_path / "k.cu", "k")


@pytest.mark.parametrize(
    ("header", "start", "options"),
    [
        ("type.h", '#include "type.h"', []),
        ("my inc/type.h", "#include <type.h>", ["--include-path=my inc"]),
        ("my inc/type.h", "#include <type.h>", ["-I", "my inc"]),
        ("type.h", "", ["--pre-include=type.h"]),
        ("my inc/type.h", '#define NAME "type.h"\n#include NAME', ["-Imy inc"]),
    ],
)
def test_any_header_that_was_read_is_watched(header, start, options, tmp_path, monkeypatch):
    def dtype_in(folder, name):
        (tmp_path / folder / "my inc").mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / header).write_text(f"using T = {name};")
        monkeypatch.chdir(tmp_path / folder)
        kernel = jit.kernel(f"{start}\n__global__ void k(T* x) {{}}", "k", options=options)
        return kernel.parameters[0].dtype

    found = [dtype_in(*each) for each in (("a", "float"), ("a", "short"), ("b", "int"))]
    assert found == [torch.float32, torch.int16, torch.int32]


def test_a_new_header_that_hides_the_old_one_is_read(tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder, name, dtype in (folders[1], "int", torch.int32), (folders[0], "char", torch.int8):
        folder.mkdir()
        (folder / "type.h").write_text(f"using T = signed {name};")
        source = "#include <type.h>\n__global__ void k(T* x) {}"
        assert jit.kernel(source, "k", include_paths=folders).parameters[0].dtype == dtype


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    program = _nvrtc.Program(SCALE, "scale<float>")
    assert b".entry" in _nvrtc.compile_for(program, "99.0").image
    assert _nvrtc.compile_for(program, "8.6").image.startswith(b"\x7fELF")


def test_each_device_header_compiles_alone_with_no_nvcc_and_no_compiler():
    headers = [
        str(path.relative_to(sources.CSRC)) for path in sources.source_files(sources.CSRC, "device")
    ]
    script = f"""
        from warpsmith import jit
        for header in {headers}:
            print(jit.kernel('#include "' + header + '"\\n__global__ void k(uint32_t n) {{}}', "k"))
    """
    printed = run_python(
        script, PATH="", CUDACXX="/no/such/nvcc", TORCH_CUDA_ARCH_LIST="9.0a"
    ).stdout
    assert len(headers) > 20 and printed == "<kernel k(n)>\n" * len(headers)


@pytest.mark.gpu
class TestOnAGpu:
    def test_more_dynamic_shared_memory_than_48_kib(self):
        source = """__global__ void reverse(float* x, int n) {
          extern __shared__ float held[];
          for (int i = threadIdx.x; i < n; i += blockDim.x) held[i] = x[i];
          __syncthreads();
          for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = held[n - 1 - i];
        }"""
        x, reverse = torch.arange(15000.0, device="cuda"), jit.kernel(source, "reverse")
        reverse(x, len(x), grid=1, block=256, shared_memory=x.nbytes)
        assert x.tolist() == list(range(15000))[::-1]
        assert reverse.resources(256, x.nbytes).limited_by == "shared memory"

    def test_a_new_thread_can_launch(self):
        x, scale = torch.ones(4, device="cuda"), jit.kernel(SCALE, "scale<float>")
        out = torch.zeros_like(x)
        thread = threading.Thread(target=lambda: scale(x, out, 3, 4, grid=1, block=4))
        thread.start()
        thread.join()
        assert out.tolist() == [3] * 4

    def test_a_first_call_can_be_captured(self):
        x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
        op = jit.elementwise("x * 17")
        with ws.backend("native"), torch.cuda.graph(graph):
            out = op(x)
        x.fill_(2)
        graph.replay()
        assert out.tolist() == [34] * 64
