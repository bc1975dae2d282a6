"""Run ONNX's own node tests for the supported operators: `python tests/frontends/node_suite.py [OPERATOR ...]`."""

import collections
import sys
import warnings

import jax
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from pulsejax import PulsifyError, from_onnx
from pulsejax._frontends.onnx.graph import RULES


def array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def outcome(case):
    """The kind of outcome, and its reason. Cases in double precision get 64 bits."""
    inputs, expected = ([array(x) for x in side] for side in case.data_sets[0])
    is_double = any(getattr(x, "dtype", None) == np.float64 for x in (*inputs, *expected))
    result = "passed", ""
    try:
        with jax.enable_x64(is_double):
            found = from_onnx(case.model)(*inputs)
            for y, wanted in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
                assert (y.shape, y.dtype) == (wanted.shape, jax.dtypes.canonicalize_dtype(wanted.dtype))
                if not np.allclose(np.float64(y), np.float64(wanted), case.rtol, case.atol, equal_nan=True):
                    # The suite's tolerance can be finer than the dtype: 1e-7 beside thousands, or 1e-3 in 16 bits.
                    scale = float(jax.numpy.finfo(y.dtype).eps) * abs(np.float64(wanted)).max()
                    np.testing.assert_allclose(np.float64(y), np.float64(wanted), 0, 2 * scale)
                    result = "rounded", "outside the suite's tolerance, but within two roundings of the largest value"
    except PulsifyError as error:
        return "WRONG" if "differs from" in error.problem else "refused", error.problem
    except Exception as error:
        return "WRONG", repr(error)[:400]
    return result


def main(operators):
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases() if len(case.model.graph.node) == 1]
    counts = collections.Counter()
    for case in cases:
        if case.model.graph.node[0].op_type in operators and "_expanded" not in case.name:
            result, reason = outcome(case)
            counts[result] += 1
            if reason:
                print(f"{result}: {case.name}: {reason}", flush=True)
    print(f"{len(operators)} operators: {dict(counts)}")
    return counts["WRONG"]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or RULES) > 0)
