"""A kernel as a package of its own: pip install --no-build-isolation .

It needs warpsmith to build, for the headers, and not to run.
"""

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

from warpsmith import jit

setup(
    name="row-norms",
    version="1.0",
    ext_modules=[
        CUDAExtension(  # type: ignore[no-untyped-call]
            "row_norms",
            ["binding.cpp", "kernel.cu"],
            include_dirs=jit.include_paths(),
            extra_compile_args={"cxx": [], "nvcc": ["-lineinfo"]},
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
