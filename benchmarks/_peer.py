"""What both sides of a comparison share. It needs only the standard library."""

import resource
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
TRL_PYTHON = HERE.parent / ".venv-trl" / "bin" / "python"


def trl_python() -> Path:
    if not TRL_PYTHON.exists():
        sys.exit("TRL has no environment yet: run `make .venv-trl/.installed`")
    return TRL_PYTHON


def peak_memory() -> int:
    """Of this process, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
