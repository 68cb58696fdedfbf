"""One HTML page about one or more runs. This package loads without torch."""

from ._files import read_metrics
from ._page import write_report

__all__ = ["read_metrics", "write_report"]
