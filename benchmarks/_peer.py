"""What both sides of a comparison share. It needs only the standard library."""

import resource
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent


def python_of(environment: str) -> Path:
    python = HERE.parent / f".venv-{environment}" / "bin" / "python"
    if not python.exists():
        sys.exit(f"{environment} has no environment yet: run `make .venv-{environment}/.installed`")
    return python


def peak_memory() -> int:
    """Of this process, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
