"""`assert_streams` without gradients, which double its time. A test that wants them passes `gradients=True`."""

import functools

from pulsejax import testing

assert_streams = functools.partial(testing.assert_streams, gradients=False)
