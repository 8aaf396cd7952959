"""The library is loaded with ctypes, so its name and the wheel's tag depend on no Python version."""

import os

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools_rust import Binding, RustBin, RustExtension


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class PlainLibraryName(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".dll" if os.name == "nt" else ".so")


library = RustExtension("loadquant._native", binding=Binding.NoBinding, debug=False, args=["--locked"])
command = RustBin("loadquant", debug=False, args=["--locked"])

setup(
    # scripts/release adds the two files itself, from its cross builds.
    rust_extensions=[] if os.environ.get("LOADQUANT_SKIP_RUST") else [library, command],
    distclass=NativeDistribution,
    cmdclass={"bdist_wheel": AnyPythonWheel, "build_ext": PlainLibraryName},
)
