"""Build libraries with which onnxruntime-gpu starts its CUDA provider where there is no GPU.

    python tests/runtime/cuda/stand_in.py FOLDER

With LD_LIBRARY_PATH=FOLDER the provider places nodes as it would on a GPU, but computes nothing.
This needs Linux, a C compiler and binutils, and no part of CUDA.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(provider, folder):
    """Write one library with every function that `provider` calls, under all the names it asks."""
    linked = output_of("readelf", "--wide", "--dynamic", "--dyn-syms", provider)
    functions = set(re.findall(r" UND ((?:__)?cu\w+)", linked))
    libraries = set(re.findall(r"\[(lib(?:cu|nv)[\w.]+)\]", linked))
    # Recent builds open cuDNN by themselves, and look its functions up by name.
    functions |= {name.decode() for name in re.findall(rb"cudnn[A-Z]\w+", provider.read_bytes())}
    libraries.add("libcudnn.so.9")

    folder.mkdir(parents=True, exist_ok=True)
    defaults, versions = folder / "defaults.c", folder / "versions.map"
    defaults.write_text(
        "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in functions)
    )
    # Each library's symbols have its name for their version, which the loader must find declared.
    versions.write_text("".join(f"{name} {{}};\n" for name in libraries))
    answers, built = Path(__file__).with_suffix(".c"), folder / "stand_in.so"
    flags = "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,--version-script={versions}"
    output_of("cc", *flags, answers, defaults, "-o", built)
    for name in libraries:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(built.name)


if __name__ == "__main__":
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    provider = package / "capi" / "libonnxruntime_providers_cuda.so"
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if not provider.exists():
        sys.exit(f"{package} has no CUDA provider. Install onnxruntime-gpu.")
    build(provider, Path(sys.argv[1]))
