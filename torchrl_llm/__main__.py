"""For `python -m torchrl_llm` and `torchrun -m torchrl_llm`."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
