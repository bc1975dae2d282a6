"""A stream's logical state, in memory and in a file. `docs/serving.md` describes the format."""

import itertools
import json
import math
import os
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pulsejax._errors import PulsifyError
from pulsejax._lower.program import State
from pulsejax._plan.plan import Plan
from pulsejax._runtime import archive, version_1
from pulsejax._runtime.engine import Engine
from pulsejax._runtime.identity import Identity, Mismatch, adopted, identity
from pulsejax._runtime.ledger import Ledger
from pulsejax._runtime.sketch import as_bytes

_KIND = "pulsejax stream state"
_VERSION = 2
_LONGEST_DESCRIPTION = 2**25


class Snapshot(NamedTuple):
    ledger: Ledger
    state: State  # of NumPy arrays


def start(engine: Engine, resume: archive.Path | None) -> Snapshot:
    if resume is not None and not isinstance(resume, (str, os.PathLike)):
        raise PulsifyError(f"resume takes the path of a saved stream, not {type(resume).__name__}.")
    if resume is not None:
        return _load(resume, engine)
    ledger = Ledger.of_new_stream(engine.planned)
    ledger.controls = engine.binding.defaults
    return Snapshot(ledger, engine.first)


def steered(engine: Engine, snapshot: Snapshot, changes: Mapping[str, Any] | None) -> Snapshot:
    """With other values of some controls."""
    if changes is None:
        return snapshot
    ledger, state = snapshot
    ledger.controls = engine.binding.changed(ledger.controls, changes)
    derived = engine.derive(ledger.controls)
    return Snapshot(ledger, state._replace(derived=derived) if ledger.stepped else engine.start(derived))


def save(path: archive.Path, engine: Engine, snapshot: Snapshot) -> None:
    ledger, state = snapshot.ledger, snapshot.state
    about = {
        "kind": _KIND,
        "version": _VERSION,
        "model": identity(engine),
        "pulses": ledger.stepped // ledger.pulse,
        "waiting": ledger.waiting,
        "flags": int(state.flags),
    }
    arrays = {f"input_{k}": as_bytes(x) for k, x in enumerate(ledger.pending)}
    arrays |= {f"buffer_{k}": as_bytes(x) for k, x in enumerate(jax.tree.leaves(state.buffers))}
    arrays |= {f"control_{k}": as_bytes(x) for k, x in enumerate(ledger.controls)}
    archive.write(path, about, arrays)


def moved(snapshot: Snapshot, origin: Engine, engine: Engine) -> Snapshot:
    """A live stream's state, for another binding of the same model."""
    if origin.siblings == engine.siblings:
        return snapshot
    old, ledger = snapshot.ledger, Ledger(engine.planned)
    ledger.stepped, ledger.waiting, ledger.flags, ledger.pending = old.stepped, old.waiting, old.flags, old.pending
    buffers, ledger.controls = snapshot.state.buffers, old.controls
    try:
        return _snapshot(engine, ledger, adopted(engine, identity(origin), lambda k, _: buffers[k]))
    except Mismatch as mismatch:
        raise PulsifyError(f"this stream belongs to another model, with {mismatch}.") from None


def _snapshot(engine: Engine, ledger: Ledger, buffers: tuple[Any, ...]) -> Snapshot:
    engine.planned.check_length(ledger.stepped + ledger.waiting, ended=False)
    counters: list[Any] = [np.array(n, np.int32) for n in (_clock(engine.planned.plan, ledger), ledger.flags)]
    return Snapshot(ledger, State(counters[0], counters[1], buffers, (), engine.derive(ledger.controls)))


def _clock(plan: Plan, ledger: Ledger) -> int:
    """Where the clock steps back is the plan's own business, so it is not saved."""
    pulses = ledger.stepped // ledger.pulse
    horizon, cycle, _ = plan.clock
    cycles = max((pulses - horizon) // cycle + 1, 0) if plan.longest == math.inf else 0
    return pulses - cycles * cycle


def _load(path: archive.Path, engine: Engine) -> Snapshot:
    try:
        with open(path, "rb") as file:
            start = file.read(4)
            if not b"PK\x03\x04".startswith(start):
                raise _refusal(path, "it is not a saved stream")
            with zipfile.ZipFile(file) as members:
                return _read(path, members, engine)
    except PulsifyError:
        raise
    except Mismatch as mismatch:
        raise _refusal(path, f"it was saved by another model, with {mismatch}") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise _refusal(path, str(error.strerror).lower()) from error
    except Exception as error:  # zipfile, zlib, json and NumPy each have their own ways to say "damaged"
        raise _refusal(path, f"it is truncated or damaged ({error})") from error


def _refusal(path: archive.Path, cause: str) -> PulsifyError:
    return PulsifyError(f"cannot resume from {path}: {cause}.")


def _member(members: zipfile.ZipFile, name: str, most: int) -> np.ndarray:
    if members.getinfo(f"{name}.npy").file_size > most + 1024:
        raise ValueError(f"{name} is larger than the model's state")
    with members.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # reading to the end also verifies the checksum
            raise ValueError(f"{name} has bytes left over")
    return array


def _read(path: archive.Path, members: zipfile.ZipFile, engine: Engine) -> Snapshot:
    described = "about.npy" in members.namelist()
    about = json.loads(_member(members, "about", _LONGEST_DESCRIPTION).item()) if described else {}
    if about.get("kind") != _KIND:
        raise _refusal(path, "it is not a saved stream")
    if about["version"] not in (1, _VERSION):
        cause = f"it has format version {about['version']}, and this pulsejax reads up to {_VERSION}. Upgrade"
        raise _refusal(path, cause)

    def array(name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return _member(members, name, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def buffer(k: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return array(f"buffer_{k}", shape, dtype)

    if about["version"] == 1:
        with engine.planned.settings.live():
            buffers = version_1.read_buffers(engine.planned, engine.originals, about["fingerprint"], buffer)
    else:
        buffers = _read_buffers(engine, about["model"], buffer)
    ledger = Ledger(engine.planned)
    ledger.stepped, ledger.waiting = int(about["pulses"]) * ledger.pulse, int(about["waiting"])
    # Before its first step, a stream waited for as long a min_length as the release that saved it had found.
    most = max(ledger.pulse, engine.planned.plan.domain.shortest) if ledger.stepped else 2**31
    if ledger.stepped < 0 or not 0 <= ledger.waiting < most:
        raise ValueError("its frame counts are impossible")
    ledger.pending = [
        array(f"input_{k}", port.sized(ledger.waiting), port.dtype) for k, port in enumerate(ledger.ports)
    ]
    ledger.flags, controls = int(about["flags"]), engine.planned.signature.controls.leaves
    if about["version"] == 1:  # those arguments were among the weights, which have been compared
        ledger.controls = engine.binding.defaults
    else:
        ledger.controls = tuple(array(f"control_{k}", x.shape, x.dtype) for k, x in enumerate(controls))
    return _snapshot(engine, ledger, buffers)


def _read_buffers(
    engine: Engine, theirs: Identity, read: Callable[[int, tuple[int, ...], np.dtype], np.ndarray]
) -> tuple[Any, ...]:
    firsts = [0, *itertools.accumulate(len(buffer["arrays"]) for buffer in theirs["buffers"])]

    def buffer(source: int, shapes: Any) -> Any:
        leaves, tree = jax.tree.flatten(shapes)
        return jax.tree.unflatten(tree, [read(k, x.shape, x.dtype) for k, x in enumerate(leaves, firsts[source])])

    return adopted(engine, theirs, buffer)
