"""Builds the native parts. Each is optional: without it, fastcnn falls back and says so."""

import runpy
import sys
from importlib import import_module, util
from pathlib import Path

from setuptools import Extension, find_packages, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

# The stable ABI of torch 2.10: one binary runs on that release and every later one.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
FLAGS = ["-O3", "-g0", "-std=c++17", "-fvisibility=hidden"]
KERNEL_FLAGS = [*FLAGS, STABLE_ABI, "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
# GCC 12 warns about its own intrinsics, and Clang about the flag that silences that.
KERNEL_FLAGS += ["-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"]
# Where there is no network to fetch pybind11 from, the copy inside PyTorch serves.
PYBIND11 = (
    [import_module("pybind11").get_include()] if util.find_spec("pybind11") else include_paths()
)


def files(folder: str, pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc", folder).rglob(pattern))


class OptionalBuild(BuildExtension):
    """Carries on when a compiler is missing or fails."""

    def build_extensions(self) -> None:
        try:
            super().build_extensions()
        except Exception as error:
            print(f"fastcnn: no native code was built: {error}", file=sys.stderr)

    def build_extension(self, extension: Extension) -> None:
        try:
            if extension.name == "fastcnn._cuda":
                runpy.run_path("csrc/cuda/nvcc.py")["add_kernels"](extension, Path(self.build_temp))
            super().build_extension(extension)
        except Exception as error:
            print(f"fastcnn: {extension.name} was not built: {error}", file=sys.stderr)


extensions = [
    CppExtension(
        "fastcnn._cpu",
        files("cpu", "*.cpp"),
        depends=files("cpu", "*.h"),
        extra_compile_args=KERNEL_FLAGS,
        py_limited_api=True,  # keeps libtorch_python, which has no stable ABI, out of the link
        optional=True,
    ),
    CppExtension(
        "fastcnn._cuda",
        files("cuda", "*.cpp"),
        depends=files("cuda", "*.h"),
        extra_compile_args=[*FLAGS, STABLE_ABI],
        py_limited_api=True,
        optional=True,
    ),
    Extension(
        "fastcnn._text",
        files("text", "*.cpp"),
        depends=files("text", "*.h"),
        include_dirs=PYBIND11,
        extra_compile_args=FLAGS,
        optional=True,
    ),
]

setup(
    packages=[*find_packages(include=["fastcnn", "fastcnn.*"]), *find_packages("kernels")],
    package_dir={"fastcnn_kernels": "kernels/fastcnn_kernels"},
    package_data={"fastcnn": ["py.typed", "data/*"]},
    ext_modules=extensions,
    cmdclass={"build_ext": OptionalBuild},
)
