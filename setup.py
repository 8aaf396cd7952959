"""The library is loaded with ctypes, so its name and the wheel's tag depend on no Python version."""

import os

from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class PlainLibraryName(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".dll" if os.name == "nt" else ".so")


setup(cmdclass={"bdist_wheel": AnyPythonWheel, "build_ext": PlainLibraryName})
