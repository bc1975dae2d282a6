"""Primitives that are refused along time, each for a reason."""

from pulsejax._errors import Reason
from pulsejax._ir.values import Value
from pulsejax._plan.builder import Builder, Table
from pulsejax._trace.graph import Eqn

rule = Table()


def _refuse(names: str, reason: Reason, problem: str, advice: str) -> None:
    @rule(names, f"Refused ({reason.value}): it {problem} {advice}")
    def _(b: Builder, eqn: Eqn, *operands: Value) -> Value:
        raise b.refusal(f"{eqn.name} {problem}", reason, advice)


_refuse(
    """iota_2x32_shape philox2x32 philox4x32 random_gamma random_gamma_grad random_poisson raw_bits
    rng_bit_generator rng_uniform threefry2x32 threefry4x32 from_edtype to_edtype""",
    Reason.NO_RULE,
    "draws random numbers in a way that pulsejax cannot yet cut into frames.",
    "Pass noise in as a streamed argument, or split a key inside a lax.scan over time.",
)
_refuse(
    "call_exported custom_partitioning cudnn_fusion custom_lin ffi_call linear_call noinline pallas_call "
    "pure_callback vprim",
    Reason.NO_RULE,
    "runs code that pulsejax cannot see into.",
    "Write it in JAX, or call it on one frame at a time inside a lax.scan or lax.map over time.",
)
_refuse(
    """dot_product_attention_bwd dot_product_attention_bwd_wrapper dot_product_attention_fp8_bwd
    dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
    dot_product_attention_fwd dot_product_attention_fwd_wrapper dot_general_ext ragged_dot_general scaled_dot
    scaled_matmul scaled_matmul_wrapper""",
    Reason.NO_RULE,
    "is a fused kernel that hides its mask and its groups.",
    "Use the plain form, such as implementation='xla' for attention.",
)
_refuse(
    """all_gather all_gather_invariant all_gather_reduced all_to_all axis_index core_map pbroadcast pmax pmin ppermute
    precv psend psum psum_invariant pvary ragged_all_to_all reduce_scatter shard_map""",
    Reason.NO_RULE,
    "spreads one sequence over devices.",
    "Stream the single-device function, and shard the streams with model.pool(size, mesh=...).",
)
_refuse(
    "select_and_gather_add select_and_scatter select_and_scatter_add",
    Reason.NO_RULE,
    "is the derivative of a pooling window.",
    "Differentiate outside: jax.grad works through pulsed(...) and step.",
)
_refuse(
    "unvmap_all unvmap_any unvmap_max",
    Reason.NO_RULE,
    "belongs to a run-time check over the whole sequence.",
    "Move eqx.error_if outside the function.",
)


@rule(
    """addupdate after_all check create_token dce_sink debug_callback debug_print empty_ref free_ref freeze get
    io_callback new_ref run_state swap""",
    "Refused (has an effect): a stream would repeat it on every pulse. Return the value and act on it outside.",
)
def _effect(b: Builder, eqn: Eqn, *operands: Value) -> Value:
    raise b.refusal(f"{eqn.name} does more than compute a value.", Reason.EFFECT, "Return the value instead.")
