"""Every kernel compiles for every generation of card, once, with no card at hand."""

import ast
import json
import os
import subprocess
import sys

import pytest

from tests.support.workers import ROOT

pytestmark = pytest.mark.slow

TARGETS = ["75:float16", "86:bfloat16", "86:float32", "89:bfloat16", "90:bfloat16", "120:bfloat16"]
# The least that any of them gives a block without asking.
SHARED_BYTES = 48 * 1024


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, "-m", "tests.support.kernel_builds", *TARGETS]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stderr[-4000:]
    return dict(zip(TARGETS, json.loads(done.stdout)))


def launched_kernels():
    sources = (ast.parse(path.read_text()) for path in (ROOT / "mpipe" / "ops").glob("*.py"))
    calls = (node for source in sources for node in ast.walk(source) if isinstance(node, ast.Call))
    names = (call.args[0] for call in calls if getattr(call.func, "id", "").startswith("launch"))
    return {name.value for name in names if isinstance(name, ast.Constant)}


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_to_vector_loads_and_fits_in_registers(builds, target):
    kernels = builds[target]["kernels"]
    assert {each["kernel"] for each in kernels} == launched_kernels()
    assert [each for each in kernels if each["spilled_bytes"] or not each["is_vectorised"]] == []
    assert max(each["shared_bytes"] for each in kernels) <= SHARED_BYTES


@pytest.mark.parametrize("target", TARGETS)
def test_another_batch_size_length_or_update_compiles_nothing(builds, target):
    assert builds[target]["for_other_shapes"] == 0


@pytest.mark.parametrize("target", TARGETS)
def test_the_residual_stream_is_rounded_after_every_step(builds, target):
    assert not any(each["has_fma"] for each in builds[target]["kernels"] if each["kernel"] == "residual.forward")
