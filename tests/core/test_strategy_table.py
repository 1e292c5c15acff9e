"""What each strategy answers about itself."""

import subprocess
import sys
from typing import get_args, get_type_hints

import pytest

from lockstep import Config
from lockstep.job.strategies import STRATEGIES


def test_every_value_of_the_setting_has_a_strategy():
    assert set(STRATEGIES) == set(get_args(get_type_hints(Config)["strategy"]))


def test_a_strategy_answers_without_torch():
    script = "import sys, lockstep.job.strategies; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("previous", "now", "uses_norm", "wants_channels_last", "phrase"),
    [
        ("exact", "fsdp", True, True, "was exact, and fsdp rounds the gradient's norm"),
        ("fsdp", "exact", False, True, "was fsdp, and only exact makes convolutions channels-last"),
        ("exact", "fsdp", False, True, "was exact, and only exact makes convolutions channels-last"),
        ("exact", "fsdp", False, False, None),
        ("fsdp", "fsdp", True, True, None),
        ("ddp", "fsdp", True, True, None),
    ],
)
def test_a_resume_says_if_another_strategy_changes_the_bits(previous, now, uses_norm, wants_channels_last, phrase):
    reason = STRATEGIES[now].why_bits_differ_from(STRATEGIES[previous], uses_norm, wants_channels_last)
    assert phrase in reason if phrase else reason is None
