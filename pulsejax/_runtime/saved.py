"""A stream's logical state, in memory and in a file. `docs/serving.md` describes the format."""

import json
import math
import os
import zipfile
from typing import Any, NamedTuple

import jax
import numpy as np

from pulsejax._errors import PulsifyError
from pulsejax._lower.program import State
from pulsejax._runtime import archive
from pulsejax._runtime.compiled import Compiled
from pulsejax._runtime.fingerprint import MEANINGS, as_bytes
from pulsejax._runtime.ledger import Ledger

_KIND = "pulsejax stream state"
_VERSION = 1
_LONGEST_DESCRIPTION = 2**20


class Snapshot(NamedTuple):
    ledger: Ledger
    packed: list[np.ndarray]


def start(compiled: Compiled, resume: archive.Path | None) -> Snapshot:
    if resume is not None and not isinstance(resume, (str, os.PathLike)):
        raise PulsifyError(f"resume takes the path of a saved stream, not {type(resume).__name__}.")
    return Snapshot(Ledger(compiled.planned), compiled.initial) if resume is None else _load(resume, compiled)


def save(path: archive.Path, compiled: Compiled, snapshot: Snapshot) -> None:
    ledger, state = snapshot.ledger, compiled.packing.unpack(snapshot.packed)
    about = {
        "kind": _KIND,
        "version": _VERSION,
        "fingerprint": compiled.fingerprint,
        "pulses": ledger.stepped // ledger.pulse,
        "waiting": ledger.waiting,
        "clock": int(state.clock),
        "flags": int(state.flags),
    }
    arrays = {f"input_{k}": as_bytes(x) for k, x in enumerate(ledger.pending)}
    arrays |= {f"buffer_{k}": as_bytes(x) for k, x in enumerate(jax.tree.leaves(state.buffers))}
    archive.write(path, about, arrays)


def _load(path: archive.Path, compiled: Compiled) -> Snapshot:
    try:
        with open(path, "rb") as file:
            start = file.read(4)
            if not b"PK\x03\x04".startswith(start):
                raise _refusal(path, "it is not a saved stream")
            with zipfile.ZipFile(file) as members:
                return _read(path, members, compiled)
    except PulsifyError:
        raise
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


def _read(path: archive.Path, members: zipfile.ZipFile, compiled: Compiled) -> Snapshot:
    described = "about.npy" in members.namelist()
    about = json.loads(_member(members, "about", _LONGEST_DESCRIPTION).item()) if described else {}
    if about.get("kind") != _KIND:
        raise _refusal(path, "it is not a saved stream")
    if about["version"] != _VERSION:
        raise _refusal(path, f"it has format version {about['version']}, and this pulsejax reads {_VERSION}. Upgrade")
    for name, digest in compiled.fingerprint.items():
        if (about["fingerprint"][name] if name in MEANINGS else about["fingerprint"].get(name, digest)) != digest:
            raise _refusal(path, f"it was saved by another model, with {MEANINGS.get(name, 'another program')}")

    def array(name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return _member(members, name, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    ledger = Ledger(compiled.planned)
    ledger.stepped, ledger.waiting = int(about["pulses"]) * ledger.pulse, int(about["waiting"])
    if ledger.stepped < 0 or not 0 <= ledger.waiting < max(ledger.pulse, compiled.planned.plan.domain.shortest):
        raise ValueError("its frame counts are impossible")
    ledger.pending = [
        array(f"input_{k}", port.sized(ledger.waiting), port.dtype) for k, port in enumerate(ledger.ports)
    ]
    ledger.flags = int(about["flags"])
    shapes, tree = jax.tree.flatten(compiled.packing.unpack(compiled.initial).buffers)
    buffers = jax.tree.unflatten(tree, [array(f"buffer_{k}", x.shape, x.dtype) for k, x in enumerate(shapes)])
    state: Any = State(np.array(about["clock"], np.int32), np.array(about["flags"], np.int32), buffers)  # type: ignore[arg-type]
    return Snapshot(ledger, compiled.packing.pack(state))
