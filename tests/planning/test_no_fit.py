"""What is suggested when nothing fits does fit."""

import pytest

import mpipe

pytestmark = pytest.mark.slow


def test_the_ram_that_is_suggested_for_unlike_cards_is_enough():
    settings = {"devices": "rtx-2080-ti,rtx-3060", "host_memory": "16GiB"}
    words = [word for suggestion in mpipe.plan("gpt_neo_2_7b", **settings)["suggestions"] for word in suggestion]
    (size,) = (word.partition("=")[2] for word in words if word.startswith("host_memory="))
    assert mpipe.plan("gpt_neo_2_7b", **settings | {"host_memory": size})["fits"]
