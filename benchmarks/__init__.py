"""Benchmarks. Run each from the repository's root as `python -m benchmarks.<name>`."""

import sys
from pathlib import Path

# The examples are scripts, which import each other by bare name.
sys.path.append(str(Path(__file__).parent.parent / "examples"))
