"""The guarantees hold on published files."""

import pytest

from tests.guarantees.checking import check
from tests.guarantees.real_files import FILES

pytestmark = [pytest.mark.slow, pytest.mark.download]


@pytest.mark.parametrize("name", FILES)
def test_a_published_file_trains_and_predicts_as_it_is(name):
    case = FILES[name].case()
    assert check(case).outcome == (f"refused: {case.refusal}" if case.refusal else "trained")
