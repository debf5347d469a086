"""Trains tiny copies of causal types in two stages, beside the whole model. Run as a module, it tries them all."""

import json
import math
import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mpipe.errors import UserError
from mpipe.jobs.pretrained import pretrained_architecture
from tests.support import any_model, one_process
from tests.support.plans import rank, write_plan
from tests.support.tiny_models import save_tiny_model
from tests.support.workers import Case, run_cases

TOLERANCE = 5e-4
_AT_ONCE = 16


class Outcome(NamedTuple):
    verdict: str
    detail: str


def sweep(folder, model_types, devices="cpu,cpu"):
    data, outcomes, cases, opened = any_model.make_data(folder / "data"), {}, {}, {}
    for name in model_types:
        try:
            model = save_tiny_model(saved := folder / "models" / name, name)
            architecture = pretrained_architecture(str(saved))
        except UserError as error:
            outcomes[name] = Outcome("refused", str(error).replace(str(saved), name))
        except ValueError as error:
            outcomes[name] = _at_full_size(name, saved, str(error).splitlines()[0])
        else:
            units, opened[name] = list(architecture.units), (model, architecture)
            stages = [rank(units[: len(units) // 2]), rank(units[len(units) // 2 :])]
            plan = write_plan(folder / f"{name}.yaml", stages, micro_batch_size=2)
            words = [*any_model.settings(saved, data), plan, f"devices={devices}", "no_save=true"]
            cases[name] = Case([*words, "disable_validation=true"], watch=True)
    for name, run in _run_each(folder, cases).items():
        model, architecture = opened[name]
        if isinstance(run, str) or run.error:
            outcomes[name] = Outcome("failed", run if isinstance(run, str) else run.error)
        else:
            error = any_model.worst_error(run, architecture, any_model.train_reference(model, data))
            if architecture.implementation == "transformers":
                error = max(error, _adapters_error(folder / "models" / name))
            how = "packed" if architecture.can_pack else "padded"
            outcomes[name] = Outcome("agrees" if error <= TOLERANCE else "differs", f"{error:.1e}, {how}")
    return outcomes


def _at_full_size(name, folder, why):
    """A type with no tiny copy cannot be compared, but its default config can be refused."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": name}))
    try:
        pretrained_architecture(str(folder))
    except UserError as error:
        return Outcome("refused", f"at full size: {str(error).replace(str(folder), name)}")
    return Outcome("not tried", why)


def _adapters_error(folder):
    try:
        return one_process.adapters_error(folder)
    except Exception:  # The other types are still to be tried.
        traceback.print_exc()
        return math.inf


def _run_each(folder, cases):
    """If the workers die, this halves the cases until it finds the one that killed them."""
    try:
        return run_cases(folder, 2, cases) if cases else {}
    except AssertionError as error:
        if len(cases) == 1:
            return dict.fromkeys(cases, str(error)[-1500:])
    items = list(cases.items())
    return _run_each(folder, dict(items[::2])) | _run_each(folder, dict(items[1::2]))


def main():
    model_types, counts = sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), Counter()
    for start in range(0, len(model_types), _AT_ONCE):
        with tempfile.TemporaryDirectory() as folder:
            os.environ |= {"MPIPE_CACHE": folder, "HF_HUB_OFFLINE": "1"}
            for name, outcome in sorted(sweep(Path(folder), model_types[start : start + _AT_ONCE]).items()):
                print(f"{name}: {outcome.verdict}: {outcome.detail}", flush=True)
                counts[outcome.verdict] += 1
    print(dict(counts))
    sys.exit(bool(counts["differs"] or counts["failed"] or counts["not tried"]))


if __name__ == "__main__":
    main()
