"""Compile small shared libraries, for the real dynamic linker to load."""

import subprocess


def compile_library(file, code="", *options):
    """Compile C++ code into `file`, whose name is also its soname, and return the file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    command = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{file.name}", "-o", file]
    command += ["-x", "c++", "-", "-x", "none", "-Wl,--no-as-needed", *options]
    subprocess.run(command, input=code, text=True, check=True)
    return file
