"""Random programs, each checked against its offline result. `python -m tests.fuzz --help` explains a long run."""
