"""A process that checks programs, watched from outside so that a hang or an abort costs one seed."""

import multiprocessing
import os
import time
import warnings
from typing import NamedTuple

from .verdicts import Verdict

_PROGRAMS_PER_PROCESS = 300  # compiled programs pile up in JAX's caches


class Result(NamedTuple):
    """What is known of a seed so far. A worker sends one at each stage, and the last one stands if it dies."""

    seed: int
    kind: str = ""
    source: str = ""
    verdict: Verdict | None = None
    detail: str = ""
    has_reference: bool = False
    cpu_seconds: float = 0.0


def _serve(connection, xla_flags, kinds, engine):
    os.environ["XLA_FLAGS"] = " ".join([*xla_flags, os.environ.get("XLA_FLAGS", "")])
    # Only workers import JAX, once its flags are set and the pulsejax to test is chosen.
    from .check import Trial
    from .draw import choose_generator, draw

    warnings.simplefilter("ignore")
    connection.send("ready")
    while True:
        seed, start = connection.recv(), time.process_time()
        if kinds and choose_generator(seed)[0] not in kinds:
            connection.send(None)
            continue
        program, offline = draw(seed)
        connection.send(result := Result(seed, program.kind, str(program)))
        try:
            trial = Trial(program, offline, engine)
        except Exception as error:
            verdict, detail = Verdict.NO_REFERENCE, f"{type(error).__name__}: {str(error)[:200]}"
        else:
            connection.send(result := result._replace(has_reference=True))
            verdict, detail = trial.verdict()
        connection.send(result._replace(verdict=verdict, detail=detail, cpu_seconds=time.process_time() - start))


class Worker:
    def __init__(self, patience, xla_flags, kinds, engine):
        self._patience, self._arguments, self._process = patience, (xla_flags, kinds, engine), None

    def check(self, seed):
        """The seed's `Result`, or None if its program is of a kind that was not asked for."""
        if self._process is None:
            self._start()
        self._connection.send(seed)
        result = Result(seed)
        try:
            while self._connection.poll(self._patience):
                if (result := self._connection.recv()) is None:
                    return None
                if result.verdict:
                    self._checked += 1
                    if self._checked == _PROGRAMS_PER_PROCESS:
                        self.stop()
                    return result
            verdict, detail = Verdict.HANG, f"no answer in {self._patience} s"
        except EOFError:
            self._process.join()
            verdict, detail = Verdict.ABORT, f"exit code {self._process.exitcode}"
        self.stop()
        is_offline = result.source and not result.has_reference
        return result._replace(verdict=Verdict.NO_REFERENCE if is_offline else verdict, detail=detail)

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process, self._checked = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True), 0
        self._process.start()
        theirs.close()
        self._connection.recv()

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
