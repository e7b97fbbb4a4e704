"""Registers scenarios. Each returns an observation, which is compared with the one expected for a quirk's value."""

import pytest

from session_router.testing import Quirks

CASES = []


def register_quirk(name, *, default, alternatives, other_quirks=None):
    """Register a scenario for the quirk `name`.

    Args:
        name: A field of `Quirks`.
        default: The expected result with the field's default value.
        alternatives: The expected result for each other value.
        other_quirks: Other fields that the scenario needs.
    """

    def register_scenario(scenario):
        expected = {getattr(Quirks(), name): default} | alternatives
        for value, expected_result in expected.items():
            CASES.append(
                pytest.param(scenario, (other_quirks or {}) | {name: value}, expected_result, id=f"{name}={value}")
            )
        return scenario

    return register_scenario
