"""Each value of each quirk has its documented effect."""

import attrs
import pytest

from session_router.testing import Quirks, Simulator

from .scenarios import delivery, validation_and_turns  # noqa: F401 (importing them registers their scenarios)
from .scenarios.registry import CASES
from .support import run_with_virtual_clock


@pytest.mark.parametrize(("scenario", "settings", "expected"), CASES)
def test_quirk_has_the_expected_effect(scenario, settings, expected):
    async def run_scenario():
        async with Simulator(quirks=Quirks(**settings)) as sim:
            return await scenario(sim)

    assert run_with_virtual_clock(run_scenario) == expected


def test_every_quirk_has_a_scenario():
    assert {case.id.partition("=")[0] for case in CASES} == set(attrs.fields_dict(Quirks))
