"""Which GPUs a child process gets."""

import os


def visible_gpus(entry: str) -> str:
    """A child's `CUDA_VISIBLE_DEVICES`. Numbers count among the GPUs that this process sees."""
    if (inherited := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return entry
    own = [name.strip() for name in inherited.split(",") if name.strip()]
    names = [name.strip() for name in entry.split(",")]
    for name in names:
        if name.isdigit() and int(name) >= len(own):
            raise ValueError(
                f"there is no GPU {name}: CUDA_VISIBLE_DEVICES={inherited} leaves {len(own)}, from 0"
            )
    return ",".join(own[int(name)] if name.isdigit() else name for name in names)
