"""Run ONNX's own node tests for the supported operators: `python tests/frontends/node_suite.py [OPERATOR ...]`."""

import collections
import sys
import warnings

import jax
import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from pulsejax import PulsifyError, from_onnx
from pulsejax._frontends.onnx.graph import RULES


def array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def outcome(case):
    """The kind of outcome, and its reason. Cases in double precision get 64 bits."""
    inputs, expected = ([array(x) for x in side] for side in case.data_sets[0])
    is_double = any(getattr(x, "dtype", None) == np.float64 for x in (*inputs, *expected))
    try:
        with jax.enable_x64(is_double):
            found = from_onnx(case.model)(*inputs)
            for y, wanted in zip(found if isinstance(found, tuple) else [found], expected, strict=True):
                assert y.dtype == jax.dtypes.canonicalize_dtype(wanted.dtype)
                Runner.assert_similar_outputs([wanted], [np.asarray(y).astype(wanted.dtype)], case.rtol, case.atol)
    except PulsifyError as error:
        return "WRONG" if "differs from" in error.problem else "refused", error.problem
    except Exception as error:
        return "WRONG", repr(error)[:400]
    return "passed", ""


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
