"""The parts of `make gpu-check`. Each is a module's function `run`, with some arguments."""

PARTS = {
    "attention-fp32": ("attention", "fp32"),
    "attention-bf16": ("attention", "bf16"),
    "models-fp32": ("exactness", "fp32"),
    "models-bf16": ("exactness", "bf16"),
    "decoding": ("decoding",),
    "out-of-memory": ("recovery",),
    "long-rows": ("lengths",),
    "step-0.5b": ("beside_trl", "0.5B"),
    "step-7b": ("beside_trl", "7B"),
}
