"""Runs a test in a separate process, which finds the mock as its CUDA driver.

The loader reads LD_LIBRARY_PATH only at start, and the imports take a second. So one server starts with both, and
forks for each test before anything has loaded the driver or the library.
"""

import ast
import atexit
import functools
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile

import stand_in


@functools.cache
def server():
    folder = tempfile.TemporaryDirectory()
    stand_in.build(folder.name)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STAND_IN")}
    environment |= {"LD_LIBRARY_PATH": folder.name, "LOADQUANT_SCALAR": "1", "OPENBLAS_NUM_THREADS": "1"}
    # The test modules import from tests/cpp.
    environment["PYTHONPATH"] += f"{os.pathsep}{stand_in.HERE.parent}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen([sys.executable, "-X", "faulthandler", __file__], env=environment, text=True, **pipes)
    atexit.register(folder.cleanup)
    atexit.register(process.communicate)
    return process


def isolated(test):
    """The test's arguments must be literals. It also fails if it misuses the driver or leaks."""

    @functools.wraps(test)
    def run(**arguments):
        print(repr((test.__module__, test.__name__, arguments)), file=server().stdin, flush=True)
        output = ""
        while (line := server().stdout.readline()) and not line.startswith("exit code "):
            output += line
        assert line == "exit code 0\n", output + line

    return run


def serve():
    import rig

    for request in sys.stdin:
        module, name, arguments = ast.literal_eval(request)
        test = getattr(importlib.import_module(module), name).__wrapped__
        child = multiprocessing.get_context("fork").Process(target=rig.run_checked, args=(test, arguments))
        child.start()
        child.join()
        print(f"\nexit code {child.exitcode}", flush=True)


if __name__ == "__main__":
    serve()
