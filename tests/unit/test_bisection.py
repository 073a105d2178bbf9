"""The search over releases."""

from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from conformance.bisection.search import State, first_bad


@given(st.integers(1, 60), st.integers(1, 60), st.sets(st.integers(1, 118), max_size=30))
def test_the_boundary_is_as_narrow_as_the_skipped_releases_allow(goods, bads, broken):
    releases, tried = [Version(f"1.{at}") for at in range(goods + bads)], []
    broken -= {len(releases) - 1}

    def state_of(version):
        tried.append(version.minor)
        if version.minor in broken:
            return State.SKIPPED
        return State.GOOD if version.minor < goods else State.BAD

    found = first_bad(releases, state_of)
    assert found.good.minor == max(set(range(goods)) - broken)
    assert found.bad.minor == min(set(range(goods, goods + bads)) - broken)
    assert [each.minor for each in found.untried] == [*range(found.good.minor + 1, found.bad.minor)]
    assert len(tried) == len(set(tried))
    assert broken or len(tried) <= len(releases).bit_length()
