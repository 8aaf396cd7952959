"""Running compilers and the programs that they build."""

import os
import re
import shutil
import subprocess

import pytest

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CC, CXX = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")
# What examples/first.c prints: the bytes of its weight before and after.
FIRST_EXAMPLE_SIZES = [131072, 65536]


def shared(library):
    """The flags that link a program to the shared library."""
    return [library, f"-Wl,-rpath,{library.parent}"]


def attempt(*command, cwd=None, **environment):
    if command[0] in (CC, CXX):
        require(shutil.which(command[0]), f"the compiler {command[0]}")
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300, check=False)


def run(*command, **keywords):
    result = attempt(*command, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def numbers_in(text):
    return [int(number) for number in re.findall(r"\b\d+\b", text)]


def require(found, what):
    """Skips without a tool, except in CI, which installs them all."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
