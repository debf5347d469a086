"""What is suggested when nothing fits does fit."""

import pytest

import mpipe

pytestmark = pytest.mark.slow


def test_the_ram_that_is_suggested_for_unlike_cards_is_enough():
    settings = {"devices": "rtx-2080-ti,rtx-3060", "host_memory": "16GiB"}
    words = [word for suggestion in mpipe.plan("gpt_neo_2_7b", **settings)["suggestions"] for word in suggestion]
    (size,) = (word.partition("=")[2] for word in words if word.startswith("host_memory="))
    assert mpipe.plan("gpt_neo_2_7b", **settings | {"host_memory": size})["fits"]


def test_eight_bits_the_disk_and_nf4_are_suggested_where_they_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def suggestions(recipe, **settings):
        found = mpipe.plan(recipe, **settings)["suggestions"]
        for words in found:
            assert mpipe.plan(recipe, **settings | dict(word.split("=") for word in words))["fits"], words
        return found

    whole = suggestions("gpt2", devices="rtx-3060@1200MiB", host_memory="3200MiB", tokens_per_sample=256, batch_size=1)
    assert ["optimizer_bits=8"] in whole and ["offload_dir=offload"] in whole
    adapted = suggestions("qwen3_lora", devices="rtx-3060", host_memory="6GiB", batch_size=1)
    assert ["quantize=nf4"] in adapted
    assert not list(tmp_path.iterdir())
