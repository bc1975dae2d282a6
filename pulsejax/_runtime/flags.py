"""What each flag that the data can set means: the problem, its reason, and a way forward."""

from pulsejax._errors import Reason
from pulsejax._ir.steps import Flag

FOUND_IN_THE_DATA = {
    Flag.EMPTY_ROW: (
        "a query saw no key, so under a finite mask fill it averages the whole sequence.",
        Reason.FUTURE,
        "Let every query see itself, or mask the weights again after the softmax.",
    ),
    Flag.FILL_OUTWEIGHED: (
        "the scores have grown so large that they may outweigh the mask's fill, and then masked keys count.",
        Reason.FUTURE,
        "Mask with jnp.where(mask, scores, -jnp.inf), or add a lower fill.",
    ),
    Flag.BELOW_FILL: (
        "a visible score ranks behind the mask's fill, so masked keys that have not arrived may take its place.",
        Reason.FUTURE,
        "Mask with an infinite fill, and replace NaN scores with jnp.nan_to_num before the mask.",
    ),
    Flag.NEEDS_64_BITS: (
        "an integer of the imported model needs 64 bits, and JAX is set to 32.",
        Reason.TRACE,
        'Call jax.config.update("jax_enable_x64", True) first.',
    ),
    Flag.OUT_OF_RANGE: (
        "on this data, a sum over time that was reordered to stream overflows, divides by zero, cancels or is NaN.",
        Reason.FUTURE,
        "Scale the signal towards 1, add an epsilon to the divisor, or compute it in a wider dtype.\n"
        "Keep a decay in one exponent, exp(G[:, None] - G), since exp(G) and exp(-G) leave the range of floats.",
    ),
}
