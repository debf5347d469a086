"""Five causal types in two stages, against the whole model. `python -m tests.support.sweep` tries every type."""

import pytest

from tests.support.sweep import sweep

pytestmark = pytest.mark.slow

MODEL_TYPES = ["qwen3", "gemma3_text", "qwen3_moe", "phi3", "gpt_oss"]


@pytest.fixture(scope="module")
def outcomes(hardware, tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("sweep"), MODEL_TYPES, ",".join(f"{each}@1GiB" for each in hardware[:2]))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_losses_and_gradients_are_those_of_the_whole_model_and_it_can_pack(outcomes, model_type):
    assert outcomes[model_type].verdict == "agrees" and "packed" in outcomes[model_type].detail, outcomes[model_type]
