"""Everything that depends on the JAX version, or reaches past its public interface."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import jax
from jax.extend import core
from jaxlib import xla_client

# Part of jit's cache key, so that traces made with substitutes never mix with the host program's.
_substituting = jax.make_user_context(False)
_install_lock = threading.Lock()
_installed: list[Callable[[], None]] = []
_users = 0


def trace(fn: Callable[..., Any], avals: Sequence[jax.ShapeDtypeStruct]) -> tuple[Any, list[Any], Any]:
    """`fn`'s jaxpr, the enclosing traces' values that it takes before `avals`, and its output tree."""
    traced: Any = jax.jit(fn).trace(*avals)
    return traced.lojax.jaxpr, list(traced._consts), traced.out_tree


def is_jaxpr(x: Any) -> bool:
    return isinstance(x, (core.Jaxpr, core.ClosedJaxpr))


def open_jaxpr(x: Any) -> tuple[Any, list[Any]]:
    return getattr(x, "jaxpr", x), list(getattr(x, "consts", ()))


def normal_params(eqn: Any) -> dict[str, Any]:
    """An equation's parameters, under the same names in every version."""
    params = dict(eqn.params)
    if "ft_in" in params:
        consts, carry, _ = params.pop("ft_in").unpack()
        params.update(num_consts=len(list(consts)), num_carry=len(list(carry)))
        del params["ft_out"]
    return params


def bind(primitive: core.Primitive, args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    result = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def own_frames(traceback: Any) -> Iterator[tuple[CodeType, int]]:
    """The frames inside an equation's own jaxpr, innermost first. Beyond them is whoever traced that first."""
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        if code.co_name.startswith("trace_to_jaxpr"):
            return
        yield code, offset


def is_jax_function(jaxpr: Any) -> bool:
    """Whether JAX's own library defines the function that `jaxpr` came from."""
    return f" at {jax.__path__[0]}" in (open_jaxpr(jaxpr)[0].debug_info.func_src_info or "")


def _install(owner: Any, name: str, substitute: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    if hasattr(original, "__wrapped__") and original.__code__.co_freevars == ("fun",):
        # Inside JAX's wrapper, the substitute also reaches `from jax.lax import ...`.
        owner, name = original.__closure__[0], "cell_contents"
        original = owner.cell_contents

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (substitute if _substituting.value else original)(*args, **kwargs)

    restore = vars(owner)[name] if isinstance(owner, type) else original
    setattr(owner, name, dispatch)
    _installed.append(lambda: setattr(owner, name, restore))


@contextlib.contextmanager
def substituted(substitutes: Sequence[tuple[Any, str, Callable[..., Any]]]) -> Iterator[None]:
    """Replace functions for this thread only, and only while tracing."""
    global _users
    with _install_lock:
        for substitute in substitutes if _users == 0 else ():
            _install(*substitute)
        _users += 1
    try:
        with _substituting(True):
            yield
    finally:
        with _install_lock:
            _users -= 1
            while _users == 0 and _installed:
                _installed.pop()()


def is_substituting() -> bool:
    """Whether pulsejax is tracing a user's function on this thread."""
    return bool(_substituting.value)


@functools.cache
def inline_cpu_device() -> jax.Device:
    """A CPU device of our own, whose programs run on the calling thread.

    JAX hands each call to a worker thread, which costs a small step a quarter of its time. Its switch for that is
    global, and belongs to the host program.
    """
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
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
