"""Builds the native parts. With no C++ compiler it skips them, and fastcnn says so when used."""

import runpy
import subprocess
import sys
from functools import cached_property
from importlib import import_module, util
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.errors import CCompilerError, ExecError, PlatformError
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

# The stable ABI of torch 2.10: one binary runs on that release and every later one.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
FLAGS = ["-O3", "-g0", "-std=c++17", "-fvisibility=hidden", f"-I{Path('csrc').resolve()}"]
CORE_FLAGS = [*FLAGS, "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
# GCC 12 warns about its own intrinsics, and Clang about the flag that silences that.
CORE_FLAGS += ["-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"]
# csrc/core is compiled once, and linked into each of these.
CORE_BINDINGS = {"fastcnn._cpu", "fastcnn._runtime"}
# Builds only with a GCC or Clang that has C++17, on a POSIX system.
COMPILER_PROBE = "#include <optional>\n#include <sys/mman.h>\nstd::optional<int> x{__GNUC__};\n"
# Where there is no network to fetch pybind11 from, the copy inside PyTorch serves.
PYBIND11 = (
    [import_module("pybind11").get_include()] if util.find_spec("pybind11") else include_paths()
)


def files(folder: str, pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc", folder).rglob(pattern))


class Build(BuildExtension):
    """Carries on without a compiler. An error in the C++ itself stops the build."""

    def build_extensions(self) -> None:
        if self.has_compiler():
            super().build_extensions()
        else:
            print("fastcnn: no C++17 compiler, so no native code was built", file=sys.stderr)
            self.extensions.clear()

    def has_compiler(self) -> bool:
        probe = Path(self.build_temp, "probe.cpp")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text(COMPILER_PROBE)
        try:
            self.compiler.compile([str(probe)], self.build_temp, extra_postargs=FLAGS)
        except (CCompilerError, ExecError, PlatformError):
            return False
        return True

    @cached_property
    def core_objects(self) -> list[str]:
        sources = files("core", "*.cpp")
        return self.compiler.compile(sources, self.build_temp, extra_postargs=CORE_FLAGS)

    def build_extension(self, extension: Extension) -> None:
        if extension.name in CORE_BINDINGS:
            extension.extra_objects = self.core_objects
            extension.depends += files("core", "*.*")
            extension.extra_link_args += ["-pthread"]
        if extension.name == "fastcnn._cuda":
            try:
                runpy.run_path("csrc/cuda/nvcc.py")["add_kernels"](extension, Path(self.build_temp))
            except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
                print(f"fastcnn: no usable nvcc, so no CUDA C++ kernels: {error}", file=sys.stderr)
                return
        super().build_extension(extension)


extensions = [
    CppExtension(
        "fastcnn._cpu",
        files("torch", "*.cpp"),
        depends=files("torch", "*.h"),
        extra_compile_args=[*FLAGS, STABLE_ABI],
        py_limited_api=True,  # keeps libtorch_python, which has no stable ABI, out of the link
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
        "fastcnn._runtime",
        files("runtime", "*.cpp"),
        depends=files("runtime", "*.h"),
        include_dirs=PYBIND11,
        extra_compile_args=FLAGS,
    ),
]

setup(
    packages=[*find_packages(include=["fastcnn", "fastcnn.*"]), *find_packages("kernels")],
    package_dir={"fastcnn_kernels": "kernels/fastcnn_kernels"},
    package_data={"fastcnn": ["py.typed", "data/*", "server/*.html"]},
    ext_modules=extensions,
    cmdclass={"build_ext": Build},
)
