"""Reads a choice of CPU kernels, such as `native/forward:onednn`. This module loads without torch."""

ROUTES = ("torch", "onednn", "native")
PRODUCT_JOBS = ("decode", "forward", "input_grad", "weight_grad")
JOBS = ("layers", *PRODUCT_JOBS, *(f"bf16_{job}" for job in PRODUCT_JOBS))
_FOR_LAYERS = ("torch", "native")


def parse_kernels(text: str, source: str = "kernels") -> dict[str, str]:
    """The name for each of `JOBS`. It is `auto` where the text gives none. Errors begin with `source`."""
    if not isinstance(text, str):
        raise TypeError(f"{source} must be text, such as 'torch', not {text!r:.60}")
    names = dict.fromkeys(JOBS, "auto")
    for part in text.split("/"):
        job, colon, name = (one.strip() for one in part.rpartition(":"))
        if colon and job not in JOBS:
            raise ValueError(f"{source} has the job {job!r:.60}, but the jobs are {', '.join(JOBS)}")
        if name not in (allowed := ("auto", *(_FOR_LAYERS if job == "layers" else ROUTES))):
            raise ValueError(f"{source} has {part!r:.60}, but the choices there are {', '.join(allowed)}")
        if colon:
            names[job] = name
        else:
            names = dict.fromkeys(JOBS, name) | {"layers": name if name in _FOR_LAYERS else "auto"}
    return names
