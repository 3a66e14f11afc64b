"""A hopper launch that overlaps the one before must outlast it, and the emulator fails one that might not."""

import pytest
from support.cases import E4M3, Case
from support.harness import check_forward
from support.places import HOPPER

from sdpa_graph.engines.hopper.forward_config import ForwardConfig

pytestmark = [pytest.mark.places(where=lambda place: place.engine == "hopper"), pytest.mark.emulated(HOPPER)]


def test_amaxes_are_zeroed_before_the_merge_of_splits_raises_them(place):
    check_forward(Case(b=1, h=1, sq=1, skv=300, dtype=E4M3), place, ForwardConfig(1, splits=3).name)
