from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from programs import check, draw_program


@settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking would compile hundreds of programs
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=True).map(draw_program))
def test_a_random_program_streams_exactly_or_is_rightly_refused(program):
    check(program)
