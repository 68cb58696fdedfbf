"""Estimates from counts of right answers."""

import math

_Z_95 = 1.959963984540054


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """At 95%. Unlike the normal approximation, it has a width also when none or all are right."""
    centre = (right + _Z_95**2 / 2) / (total + _Z_95**2)
    radius = _Z_95 * math.sqrt(right * (total - right) / total + _Z_95**2 / 4) / (total + _Z_95**2)
    return 0.0 if right == 0 else centre - radius, 1.0 if right == total else centre + radius


def pass_at_k(right: int, samples: int, k: int) -> float:
    """The chance that k samples, drawn from these without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)
