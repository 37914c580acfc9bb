"""Tiny stand-ins for libtorch, with real libraries for each system, and ways to drive keelrl."""

import json
import shutil
from functools import cache
from typing import NamedTuple

from doctor.building import Site, defining, run, tool

# No shell, linker or format may take any of these for its own.
AWKWARD = 'the user\'s "é" $HOME `id`, 100% (a&b); \\n'

C10 = """
#include <string>
namespace c10 {
int check(std::string const& message) { return message.size(); }
int check(int code) { return code; }
std::string name() { return "c10"; }
template <class T> T cast(long value) { return value; }
template int cast<int>(long);
struct Device {};
bool operator<(Device, Device) { return false; }
}
"""
ITANIUM_STEP = "_ZN5torch5optim7RMSprop4stepEi"
MSVC_STEP = "?step@RMSprop@optim@torch@@QEAAHH@Z"
MSVC_CAST = "??$cast@H@c10@@YAHJ@Z"
MSVC_SHIFT = "??6c10@@YAHUDevice@0@H@Z"
FILES = {
    "include/torch/csrc/api/include/torch/torch.h": "#include <answer.h>\n",
    "include/answer.h": "int aoti_torch_answer(void);\n",
    "include/torch/csrc/api/include/torch/version.h": "".join(
        f"#define TORCH_VERSION_{part} {number}\n"
        for part, number in (("MAJOR", 2), ("MINOR", 4), ("PATCH", 1))
    ),
    "share/cmake/Torch/TorchConfig.cmake": "set_target_properties(torch CXX_STANDARD 20)\n",
}
PROGRAM = "#include <torch/torch.h>\nint main(void) { return aoti_torch_answer(); }\n"


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert (self.status, self.err) == (0, "")
        return json.loads(self.out)


def make(store, root, system="linux", *, answer=42, abi=1):
    """Its `aoti_torch_answer` returns `answer`, so a program's status tells which copy it got."""
    return shutil.copytree(_built(store, system, answer, abi), root)


@cache
def _built(store, system, answer, abi):
    home = store / f"{system}-{answer}-{abi}"
    site = Site(system, home / "libtorch", home / "scratch")
    lib = site.path / "lib"
    source, options = f"int aoti_torch_answer(void) {{ return {answer}; }}\n", {}
    if system == "windows":
        aliases = "".join(f'"{name}" = step\n' for name in (MSVC_STEP, MSVC_CAST, MSVC_SHIFT))
        exports = site.text("exports.def", f"EXPORTS\naoti_torch_answer\n{aliases}")
        source, options = source + defining("step"), {"links": [exports]}
    else:
        source += defining(ITANIUM_STEP)
    core = site.library(lib, "torch_cpu", source, **options)
    site.library(lib, "torch", defining("torch_nothing"), links=[core])
    if system == "linux":
        shutil.copy(_c10(store, abi), lib / "libc10.so")
    else:
        site.library(lib, "c10", defining("c10_nothing"))
    for name, text in FILES.items():
        (site.path / name).parent.mkdir(parents=True, exist_ok=True)
        (site.path / name).write_text(text)
    return site.path


@cache
def _c10(store, abi):
    library = store / f"c10-{abi}"
    options = ["-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", "-Wl,-soname,libc10.so"]
    run(tool("g++"), *options, "-xc++", "-", "-o", library, source=C10)
    return library


def add_cuda(root, system="linux"):
    """On Linux, its library prints a word as it loads, as the real one registers kernels."""
    site = Site(system, root, root.parent / "scratch")
    loaded = '#include <stdio.h>\n__attribute__((constructor)) void f(void) { puts("cuda"); }'
    site.library(root / "lib", "torch_cuda", loaded * (system == "linux") + defining("nothing"))
    site.library(root / "lib", "c10_cuda", defining("c10_cuda_nothing"))
    return root


def clang_for_macos():
    """With no SDK there is no libSystem, so its symbols are left for dyld."""
    linker = [f"--ld-path={tool('ld64.lld')}", "-mlinker-version=600"]
    options = ["--target=arm64-apple-macos14", "-nostdlib", "-Wl,-undefined,dynamic_lookup"]
    return [tool("clang"), *linker, *options]
