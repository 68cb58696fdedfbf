"""Optional packages, and the command that installs each."""

import importlib.util

_PACKAGES = {"4bit": "bitsandbytes", "ifeval": "langdetect", "math": "math_verify"}


def require_extra(extra: str, user: str) -> None:
    package = _PACKAGES.get(extra, extra)
    # A folder of that name, such as W&B leaves behind, imports as a package without an origin.
    if getattr(importlib.util.find_spec(package), "origin", None) is None:
        raise ImportError(f'{user} needs the package {package}: run pip install "torchrl_llm[{extra}]"')
