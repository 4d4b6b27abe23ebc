"""How to run compute-sanitizer on our kernels alone. Watching PyTorch's too would take most of its time."""

import ast
import os
import re
import shutil
from pathlib import Path

KERNELS = Path(__file__).parent.parent / "kernels"
FINDING = re.compile(r"^={9} (?:Error: Race|Invalid )", re.MULTILINE)
_OPTIONS = {
    "--error-exitcode": "1",
    "--target-processes": "application-only",  # pytest runs in one process, and its children only compile
    "--report-api-errors": "no",
    "--require-cuda-init": "no",
    "--show-backtrace": "device",  # the host's is a hundred frames of Python's interpreter
}


def find_program() -> str | None:
    directories = os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer", path=os.pathsep.join(directories))


def list_kernel_names(directory: Path = KERNELS) -> list[str]:
    """Of the functions under `@kernel`. Triton gives each one's name, unmangled, to its compiled code."""
    return sorted(
        node.name
        for path in directory.rglob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef)
        and any(re.match(r"(\w+\.)*kernel\b", ast.unparse(decorator)) for decorator in node.decorator_list)
    )


def build_options(tool: str) -> list[str]:
    """Each name needs an option of its own: a kernel is watched if it meets any one filter."""
    pairs = [("--tool", tool), *_OPTIONS.items(), *(("--kernel-name", f"kne={name}") for name in list_kernel_names())]
    return [word for pair in pairs for word in pair]
