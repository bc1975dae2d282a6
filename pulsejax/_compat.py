"""Everything that depends on the JAX version, or reaches past its public interface."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import jax
from jax.extend import core

from pulsejax._errors import PulsifyError

_TESTED = "0.10.2 to 0.12.2"

# Part of jit's cache key, so that traces made with substitutes never mix with the host program's.
_substituting = jax.make_user_context(False)
_install_lock = threading.Lock()
_installed: list[Callable[[], None]] = []
_users: set[object] = set()


class UnsupportedJax(PulsifyError):
    """The installed JAX lacks something that pulsejax needs. That is no fault of the user's function."""


@contextlib.contextmanager
def _internals() -> Iterator[None]:
    """Around code that reads JAX's private names, and runs none of the user's."""
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        raise UnsupportedJax(
            f"pulsejax does not work with JAX {jax.__version__} ({type(error).__name__}: {error}).",
            advice=f"It works with JAX {_TESTED}. Install one of those, or upgrade pulsejax.",
        ) from None


def trace(fn: Callable[..., Any], avals: Sequence[jax.ShapeDtypeStruct]) -> tuple[Any, list[Any], Any]:
    """`fn`'s jaxpr, the enclosing traces' values that it takes before `avals`, and its output tree."""
    traced: Any = jax.jit(fn).trace(*avals)
    with _internals():
        return getattr(traced, "lojax", traced).jaxpr, list(traced._consts), traced.out_tree


def direct_call(compiled: jax.stages.Compiled) -> Callable[..., Any]:
    """A program that has been called before, without the Python method around it."""
    return getattr(compiled, "_call", None) or compiled


def is_jaxpr(x: Any) -> bool:
    return isinstance(x, (core.Jaxpr, core.ClosedJaxpr))


def open_jaxpr(x: Any) -> tuple[Any, list[Any]]:
    return getattr(x, "jaxpr", x), list(getattr(x, "consts", ()))


def normal_params(eqn: Any) -> dict[str, Any]:
    """An equation's parameters, under the same names in every version."""
    params = dict(eqn.params)
    if eqn.primitive.name == "scan" and "num_carry" not in params:
        with _internals():
            consts, carry, _ = params.pop("ft_in").unpack()
            params.update(num_consts=len(list(consts)), num_carry=len(list(carry)))
            del params["ft_out"]
    return params


def bind(primitive: core.Primitive, args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    with _internals():
        params = primitive.get_bind_params(params)
    result = primitive.bind(*args, **params)
    return list(result) if primitive.multiple_results else [result]


def own_frames(traceback: Any) -> Iterator[tuple[CodeType, int]]:
    """The frames inside an equation's own jaxpr, innermost first. Beyond them is whoever traced that first."""
    for code, offset in zip(*traceback.raw_frames(), strict=True) if hasattr(traceback, "raw_frames") else ():
        if code.co_name.startswith("trace_to_jaxpr"):
            return
        yield code, offset


def is_softmax(jaxpr: Any) -> bool:
    """Whether `jaxpr` came from `jax.nn.softmax`, which has a derivative of its own under some settings."""
    with _internals():
        return (open_jaxpr(jaxpr)[0].debug_info.func_src_info or "").startswith(f"_softmax at {jax.__path__[0]}")


def _install(owner: Any, name: str, substitute: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    if hasattr(original, "__wrapped__") and hasattr(original, "__code__") and original.__code__.co_freevars == ("fun",):
        # Inside JAX's wrapper, the substitute also reaches `from jax.lax import ...`.
        owner, name = original.__closure__[0], "cell_contents"
        original = owner.cell_contents

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (substitute if _substituting.value else original)(*args, **kwargs)

    restore = vars(owner)[name] if isinstance(owner, type) else original
    _installed.append(lambda: setattr(owner, name, restore))
    setattr(owner, name, dispatch)


@contextlib.contextmanager
def substituted(substitutes: Sequence[tuple[Any, str, Callable[..., Any]]]) -> Iterator[None]:
    """Replace functions for this thread only, and only while tracing."""
    user = object()
    try:
        with _install_lock, _internals():
            is_first = not _users
            _users.add(user)
            for substitute in substitutes if is_first else ():
                _install(*substitute)
        with _substituting(True):
            yield
    finally:
        with _install_lock:
            _users.discard(user)
            while not _users and _installed:
                _installed.pop()()


def numpy_of_attention() -> object:
    """The module that `jax.nn.dot_product_attention` knows as `jnp`."""
    return getattr(sys.modules[jax.nn.dot_product_attention.__module__], "jnp", jax.numpy)


def module_of_interp() -> object:
    """Where `jnp.interp` looks up `searchsorted`."""
    return sys.modules.get("jax._src.numpy.lax_numpy", jax.numpy)


def is_partitionable(eqn: Any) -> bool:
    """Whether an equation runs under `jax_threefry_partitionable`. Newer versions no longer note it in equations."""
    with _internals():
        return bool(getattr(eqn.ctx, "threefry_partitionable", jax.threefry_partitionable.value))


def is_substituting() -> bool:
    """Whether pulsejax is tracing a user's function on this thread."""
    return bool(_substituting.value)


@functools.cache
def inline_cpu_device() -> jax.Device:
    """A CPU device of our own, whose programs run on the calling thread.

    JAX hands each call to a worker thread, which costs a small step a quarter of its time. Its switch for that is
    global, and belongs to the host program.
    """
    try:
        from jaxlib import xla_client

        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    except (ImportError, AttributeError, TypeError):  # only speed is lost
        return jax.local_devices(backend="cpu")[0]
    return client.local_devices()[0]


@functools.cache
def cpu_accepts(option: str, value: Any) -> bool:
    """XLA's options come and go between versions. Ours only affect speed."""
    try:
        with jax.default_device(inline_cpu_device()):
            jax.jit(lambda: 0).lower().compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
