"""The training loop. Every rank runs it in step, deciding only by numbers that all of them have."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import NoReturn

from mpipe.checkpoint.manifest import Manifest
from mpipe.config.recipe import Recipe, to_document
from mpipe.data.collated import Batches
from mpipe.data.order import Position
from mpipe.data.samples import Batch
from mpipe.doctor import check_up
from mpipe.errors import SharedError
from mpipe.hardware.host import peak_resident_bytes
from mpipe.job import Job
from mpipe.journal import Journal
from mpipe.optim.loss_scale import LossScale
from mpipe.optim.schedules import learning_rate
from mpipe.planner.correction import Correction
from mpipe.planner.simulate import Span, busy_seconds
from mpipe.planning import correction_for
from mpipe.report.metrics import UpdateRecord
from mpipe.run_folder import RunFolder
from mpipe.runtime.engine import Engine, Gradients
from mpipe.sampling import continuation, pieces_of_text
from mpipe.seeds import derive_seed
from mpipe.startup import settle_job, start_engine
from mpipe.trainable import Trainable
from mpipe.worker import Worker

_MOST_OVERFLOWS_AT_FLOOR = 100
_SETTLED_UPDATES = 10


def train(worker: Worker, recipe: Recipe, settle: Callable[[Worker, Recipe], Trainable] = settle_job) -> int:
    """Returns the exit status."""
    with ExitStack() as stack:
        folder = RunFolder(recipe.save_dir, worker.world)
        stack.callback(folder.release)
        folder.claim()
        check_up(worker)
        folder.fall_back_if_damaged(worker.say)
        for note in recipe.notes(worker.world.size):
            worker.say(note)
        job = settle(worker, recipe)
        planned, engine = start_engine(worker, job, folder)
        stack.enter_context(worker.stop.deferred())
        resumed_at = job.resume.manifest.update if job.resume else 0
        journal = Journal(worker, planned, folder.path, resumed_at, recipe.settings.common.log_interval)
        stack.callback(journal.close)
        return Trainer(worker, job, engine, folder, journal, correction_for(planned, job)).run()


def _is_due(count: int, interval: int) -> bool:
    return interval > 0 and count % interval == 0


class Trainer:
    def __init__(
        self,
        worker: Worker,
        job: Trainable,
        engine: Engine,
        folder: RunFolder,
        journal: Journal,
        correction: Correction | None,
    ) -> None:
        self._worker, self._job, self._engine, self._folder = worker, job, engine, folder
        self._journal, self._correction, self._spans = journal, correction, list[Span]()
        self._settings = settings = job.recipe.settings
        self._feed = job.training

        resumed = job.resume.manifest if job.resume else None
        self._update, self._position = (resumed.update, resumed.position) if resumed else (0, Position())
        self._resumed_at = self._update
        self._scale: LossScale | None = None
        if "fp16" in worker.devices.precisions:
            self._scale = (resumed and resumed.loss_scale) or LossScale(settings.common.fp16_init_scale)
        self._saved_at, self._saved_when, self._is_time_to_save = self._update, time.monotonic(), False
        self._valid_loss: float | None = None
        self._has_surplus = False
        self._validated_at = self._update if resumed else None
        self._stopped_by = self._overflows_at_floor = 0

    def run(self) -> int:
        dataset, checkpoint = self._settings.dataset, self._settings.checkpoint
        if self._updates_left() == 0:
            remedy = "Lower stop_min_lr" if self._rate_has_run_out() else "Raise max_update or max_epoch"
            self._journal.note(f"The run is complete at update {self._update}. {remedy} to train on.")
            return 0
        if dataset.validate_at_start and self._update == 0:
            self._validate()
        while not self._stopped_by and self._updates_left() != 0:
            epoch = self._position.epoch
            if not self._train_one_update():
                continue
            ended_epoch = self._position.epoch > epoch
            is_due = _is_due(self._update, dataset.validate_interval_updates) or (
                ended_epoch and _is_due(epoch, dataset.validate_interval)
            )
            if (is_due and self._update >= dataset.validate_after_updates) or self._updates_left() == 0:
                self._validate()
            if _is_due(self._update, self._settings.generation.sample_interval_updates):
                self._sample()
            for_epoch = ended_epoch and _is_due(epoch, checkpoint.save_interval)
            if for_epoch or self._is_time_to_save or _is_due(self._update, checkpoint.save_interval_updates):
                self._save(for_epoch)
                self._journal.write_report(self._spans)
        if not self._update and not self._stopped_by:
            raise SharedError("Every batch overflowed in fp16, so nothing was learnt. Lower fp16_init_scale.")
        if self._rate_has_run_out():
            self._journal.note(f"The learning rate has reached stop_min_lr after update {self._update}.")
        self._validate()
        self._save()
        self._prune()
        self._journal.write_report(self._spans)
        if self._stopped_by:
            kept = (
                "Nothing was saved." if checkpoint.no_save or not self._update else "Run the same command to carry on."
            )
            self._journal.note(f"Stopped after update {self._update}. {kept}")
        return self._stopped_by and 128 + self._stopped_by

    def _updates_left(self) -> int | None:
        limits, position, left = self._settings.optimization, self._position, []
        if limits.max_update:
            left.append(limits.max_update - self._update)
        if limits.max_epoch:
            left.append(self._feed.updates_left(position, limits.max_epoch))
        if self._rate_has_run_out():
            left.append(0)
        return max(min(left), 0) if left else None

    def _rate_has_run_out(self) -> bool:
        """Asked between epochs only, of the rate with which the last one ended."""
        epoch, least = self._position.epoch - 1, self._settings.optimization.stop_min_lr
        return epoch > 0 and not self._position.offset and learning_rate(self._settings, self._update, epoch) <= least

    def _train_one_update(self) -> bool:
        """False if it was skipped or cut short."""
        settings, device, number = self._settings, self._worker.device, self._update + 1
        start, epoch, left = time.perf_counter(), self._position.epoch, self._updates_left()
        self._journal.begin(f"update {number}{'' if left is None else f'/{self._update + left}'}", left)
        device.take_peak_bytes()
        batch, following = self._feed.take(self._position)
        seed, scale = (derive_seed(settings.common.seed, "update", number), self._scale.value if self._scale else None)
        gradients = self._engine.compute_gradients(batch, seed, scale or 1.0, self._journal.progress)
        if gradients is None:
            self._agree_on_stopping()
            return False
        self._position = following
        if not (math.isfinite(gradients.norm) and math.isfinite(gradients.loss)):
            self._skip(gradients, batch, seed)
            return False

        self._prune()
        if settings.optimization.sentence_avg:
            each = batch.token_count / len(batch.indices)
            gradients = replace(gradients, norm=gradients.norm * each, factor=gradients.factor * each)
        lr, limit = learning_rate(settings, self._update, epoch), settings.optimization.clip_norm
        clip = min(1.0, limit / (gradients.norm + 1e-6)) if limit else 1.0
        self._engine.step(number, lr, gradients.factor * clip, seed)
        self._update, self._overflows_at_floor = number, 0
        if self._scale:
            window = settings.common.fp16_scale_window or max(2**14 // settings.batches_per_update(epoch), 1)
            self._scale = self._scale.after_good_update(window)
        self._engine.synchronize()
        self._spans = self._engine.spans()
        peaks, host_peaks, busy = self._agree_on_stopping(
            device.take_peak_bytes() if device.is_metered else -1, peak_resident_bytes(), busy_seconds(self._spans)
        )
        record = UpdateRecord(
            number,
            epoch,
            gradients.loss,
            lr,
            gradients.norm,
            batch.token_count,
            time.perf_counter() - start,
            [int(peak) if peak >= 0 else None for peak in peaks],
            list(map(int, host_peaks)),
            busy,
            scale,
        )
        self._journal.update(record)
        if self._correction and (better := self._correction.better_plan(busy, len(batch.indices))):
            self._engine.share_samples(better[0])
            self._journal.rebalanced(*better)
        if number == 1 + self._resumed_at or number == _SETTLED_UPDATES + self._resumed_at:
            self._journal.write_report(self._spans)
        return True

    def _agree_on_stopping(self, *figures: float) -> list[list[float]]:
        """A signal may reach one rank alone, and clocks differ. The figures travel along, and come back by rank."""
        is_time = 0 < 60 * self._settings.checkpoint.save_interval_minutes <= time.monotonic() - self._saved_when
        signals, times, *gathered = self._worker.world.gather_numbers(
            [self._worker.stop.signal_number, is_time, *figures]
        )
        self._stopped_by, self._is_time_to_save = int(max(signals)), any(times)
        return gathered

    def _skip(self, gradients: Gradients, batch: Batch | Batches, seed: int) -> None:
        common, scale = self._settings.common, self._scale
        if scale is None:
            self._give_up(gradients, batch, seed, "", "Lower lr, or set clip_norm or warmup_updates.")
        lower, floor = scale.after_overflow(), common.threshold_loss_scale or 0.0
        self._overflows_at_floor += lower.value < floor
        if self._overflows_at_floor == _MOST_OVERFLOWS_AT_FLOOR:
            how_often = f", as have {_MOST_OVERFLOWS_AT_FLOOR} batches in a row at threshold_loss_scale={floor:g}"
            self._give_up(gradients, batch, seed, how_often, "Lower that or lr, or use precision=bf16 or fp32.")
        if max(lower.value, floor) <= common.min_loss_scale:
            even = f", even at a loss scale of {scale.value:.2g}"
            self._give_up(gradients, batch, seed, even, "Lower lr, or use precision=bf16 or fp32.")
        self._scale = lower if lower.value >= floor else LossScale(floor)
        self._journal.note(f"fp16 overflow: skipping this batch, and lowering the loss scale to {self._scale.value:g}.")

    def _give_up(self, gradients: Gradients, batch: Batch | Batches, seed: int, detail: str, remedy: str) -> NoReturn:
        self._journal.begin("looking for the cause")
        labels, where = self._worker.devices.labels, ""
        if first := self._engine.first_not_finite(batch, seed, self._scale.value if self._scale else 1.0):
            unit, is_backward, rank = first
            direction = "backward" if is_backward else "forward"
            where = f" It starts in the {direction} pass of {unit}, on rank {rank} ({labels[rank]})."
        ranks = ", ".join(f"{rank} ({labels[rank]})" for rank in gradients.non_finite_ranks)
        raise SharedError(
            f"Update {self._update + 1} has loss {gradients.loss:.4g}"
            f"{f' and gradients that are not finite on rank {ranks}' * bool(ranks)}{detail}.{where} "
            f"The checkpoints are untouched. {remedy}"
        )

    def _validate(self) -> None:
        batch = self._feed.validation
        if batch is None or self._stopped_by or self._validated_at == self._update:
            return
        self._journal.begin("validation")
        loss = self._engine.evaluate(batch, self._journal.progress)
        if loss is None:
            self._agree_on_stopping()
            return
        if not math.isfinite(loss):
            raise SharedError(
                f"The validation loss after update {self._update} is {loss}. The checkpoints are untouched. "
                "Lower lr, or set clip_norm or warmup_updates."
            )
        self._validated_at, self._valid_loss = self._update, loss
        self._journal.validation(self._update, loss)

    def _sample(self) -> None:
        """Without a key-value cache, for which the plan has left no room."""
        options, job = self._settings.generation, self._job
        assert isinstance(job, Job)
        self._journal.begin("sampling")
        prompt, seed = job.encode_prompt(options.sample_prompt), derive_seed(self._settings.common.seed, "sample")
        context = job.workload.tokens_per_sample
        tokens = continuation(self._engine, self._worker.world, prompt, options, seed, context, cached=False)
        text = options.sample_prompt + "".join(pieces_of_text(job.encoder(), prompt, tokens, job.stop_ids))
        self._agree_on_stopping()
        self._journal.sample(self._update, text)

    def _save(self, ends_epoch: bool = False) -> None:
        options, tokenizer = self._settings.checkpoint, self._job.tokenizer
        if options.no_save or self._saved_at == self._update:
            return
        self._correction = None  # Whatever resumes from a checkpoint must go on as this run does.
        self._journal.begin("saving")
        self._journal.flush()
        manifest = Manifest(
            update=self._update,
            position=self._position,
            loss_scale=self._scale,
            periodic=_is_due(self._update, options.save_interval_updates),
            ends_epoch=ends_epoch,
            valid_loss=self._valid_loss if self._validated_at == self._update else None,
            architecture=self._job.architecture,
            steps=self._engine.layer_state.steps if self._engine.layer_state else {},
            recipe=to_document(self._job.resolved_settings),
            data=self._job.data_identity,
            **self._job.provenance,
            tokenizer=tokenizer.filename if tokenizer else None,
        )
        path = self._folder.save(manifest, self._engine.parameters, tokenizer)
        self._saved_at, self._saved_when, self._has_surplus = self._update, time.monotonic(), True
        self._journal.note(f"Saved {path}.")

    def _prune(self) -> None:
        """Not before the newest checkpoint's weights have given a finite loss, or the run is over."""
        if self._has_surplus:
            self._worker.world.once(lambda: self._folder.shelf.prune(self._settings.checkpoint))
            self._has_surplus = False
