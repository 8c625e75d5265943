"""Building the library that stands in for CUDA, and the environment in which a process loads it."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).resolve().parent / "device.c"
CACHE = Path(sys.prefix, "simulator")
"""The library and the compilers' caches suit one build of torch, so they lie in its virtual environment."""

_CUDA_FUNCTION = re.compile(r"\b((?:__cuda|cuda|cublas|nccl|cu)[A-Z]\w+)")
_NEED_NO_DEVICE = {"ncclGetVersion", "ncclGetErrorString", "cublasLtGetVersion", "cublasGetStatusString"}


def environment(gpus: int = 1, values: bool = True) -> dict[str, str]:
    """Return the variables that put a new process on the simulated device."""
    library = _built()
    python_path = [str(SOURCE.parent / "startup"), str(SOURCE.parent.parent), os.environ.get("PYTHONPATH")]
    return {
        "LD_PRELOAD": str(library),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "SIMULATOR_VALUES": str(int(values)),
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TRITON_CACHE_DIR": str(CACHE / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(CACHE / ("inductor" if values else "inductor-without-values")),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _built() -> Path:
    headers = _package("nvidia") / "cu13" / "include"
    if not (headers / "cuda.h").exists() or not shutil.which("gcc"):
        sys.exit(
            "error: The simulator needs gcc and a CUDA 13 wheel of torch. `make test-cuda` installs one."
        )
    torch_version = (_package("torch") / "version.py").read_bytes()
    folder = CACHE / hashlib.sha256(SOURCE.read_bytes() + torch_version).hexdigest()[:12]
    library, link = folder / "libcuda.so.1", folder / "libcuda.so"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not link.exists():
            (folder / "rest.c").write_text(_other_functions(headers))
            includes = [f"-I{headers}", f"-I{_package('triton') / 'backends' / 'nvidia' / 'include'}"]
            flags = ["-shared", "-fPIC", "-O1", "-w", f"-Wl,-soname,{library.name}"]
            subprocess.run(["gcc", *flags, *includes, SOURCE, folder / "rest.c", "-o", library], check=True)
            link.symlink_to(library.name)  # Triton links its launchers against this name
    return library


def _other_functions(headers: Path) -> str:
    """Write C in which all else that torch imports, or that the driver declares, only reports success."""
    folder = _package("torch") / "lib"
    users = [folder / f"lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *users], text=True)
    declared = subprocess.check_output(["gcc", "-E", headers / "cuda.h"], text=True)
    names = set(_CUDA_FUNCTION.findall(imported + declared)) - _NEED_NO_DEVICE
    return "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in sorted(names))


def _package(name: str) -> Path:
    """Find a package's folder without importing it. One that is absent gives a folder that is absent."""
    spec = importlib.util.find_spec(name)
    return Path(next(iter(spec.submodule_search_locations or ()))) if spec else CACHE / "absent"
