"""Builds the simulator for the PyTorch that this Python has: `python -m tests.simgpu.build DIR`."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).with_name("c")
NVML_STANDIN = Path(__file__).parent.parent / "nvml/standin.c"
PACKAGES = Path(sysconfig.get_path("platlib"))

_FLAGS = [
    *("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g", "-fPIC", "-pthread"),
    *("-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter"),
    *("-isystem", PACKAGES / "nvidia/cu13/include", "-isystem", PACKAGES / "nvidia/nccl/include"),
    # CUDA's headers include crt/*.h, which only triton's wheel brings.
    *("-idirafter", PACKAGES / "triton/backends/nvidia/include"),
]
_CUDA_PARTS = [
    "machine",
    "schedule",
    "truth",
    "device",
    "memory",
    "kernels",
    "streams",
    "graphs",
    "nccl",
    "cupti",
]
_SIMULATED = re.compile(r"__cuda|cuda[A-Z]|cublas|cu[A-Z]|nccl|cupti")
_LEFT_TO_THE_REAL_LIBRARY = re.compile(
    r"cuFile|(cuda|nccl)GetError(String|Name)$|cupti(ActivityGetNextRecord|Get.*(Name|String))"
)
_MATRIX_PRODUCT = re.compile(r"cublas.*([Gg]emm|[Gg]emv|[Dd]ot)")


def _cc(*words):
    subprocess.run(["cc", *_FLAGS, *words], check=True)


def _symbols(*words):
    lines = subprocess.check_output(["nm", *words], text=True).splitlines()
    return {line.split()[-1].partition("@")[0] for line in lines if len(line.split()) > 1}


def _stub(name):
    if _MATRIX_PRODUCT.match(name):
        return f"int {name}(void *handle) {{ return run_blas_kernel(handle); }}\n"
    result = "5 /* ncclInvalidUsage */" if name.startswith("nccl") else "0"
    return f"int {name}(void) {{ return {result}; }}\n"


def _stubs_beside(objects):
    """The source of whatever else PyTorch asks of CUDA, cuBLAS and NCCL."""
    wanted = _symbols("-D", "--undefined-only", *PACKAGES.glob("torch/lib/*.so"))
    missing = sorted(wanted - _symbols("--defined-only", *objects))
    names = (n for n in missing if _SIMULATED.match(n) and not _LEFT_TO_THE_REAL_LIBRARY.match(n))
    return "int run_blas_kernel(void *handle);\n" + "".join(map(_stub, names))


def build(folder):
    """Makes libsimgpu.so, libnvidia-ml.so.1 and simgpu-truth in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    objects = {name: folder / f"{name}.o" for name in (*_CUDA_PARTS, "nvml")}
    for name, path in objects.items():
        _cc("-c", SOURCES / f"{name}.c", "-o", path)
    cuda, shared = [objects[name] for name in _CUDA_PARTS], [objects["machine"], objects["truth"]]
    (stubs := folder / "stubs.c").write_text(_stubs_beside(cuda))
    # Under the driver's name, so that PyTorch's dlopen finds it too.
    linking = "-shared", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", "-Wl,-z,defs"
    _cc(*linking, *cuda, stubs, "-ldl", "-o", folder / "libsimgpu.so")
    _cc(SOURCES / "truth_main.c", *shared, "-o", folder / "simgpu-truth")
    replaced = _symbols("--defined-only", "--extern-only", objects["nvml"])
    renames = [f"-D{name}=scripted_{name}" for name in replaced]
    nvml = NVML_STANDIN, objects["nvml"], *shared
    _cc("-shared", *renames, *nvml, "-o", folder / "libnvidia-ml.so.1")
    return folder


if __name__ == "__main__":
    build(Path(sys.argv[1]))
