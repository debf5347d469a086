"""fairseq's commands and configs: how they are read, and that they train."""

import shlex

import pytest

from mpipe.config import fairseq_flags
from mpipe.config.keys import FIELDS, short_name, split_words
from mpipe.config.reference import manual
from mpipe.errors import UserError
from tests.config.test_config import recipe
from tests.support.data import DATA_BIN, expected_items
from tests.support.workers import ROOT, Case, run_cases

GPT2_BIG = shlex.split(
    "--task language_modeling --arch transformer_lm_gpt2_big --optimizer nag --clip-norm 0.1 --lr 0.0001 "
    "--lr-scheduler cosine --max-lr 1.0 --t-mult 2 --lr-period-updates 270000 --lr-shrink 0.75 --warmup-updates 16000 "
    "--warmup-init-lr 1e-07 --max-tokens 2048 --update-freq 3 --tokens-per-sample 3072 --sample-break-mode eos "
    "--seed 1 --skip-invalid-size-inputs-valid-test --ddp-backend=no_c10d --min-lr 1e-09 --fp16 "
    "--save-interval-updates 2000 --keep-interval-updates 1"
)
MEGATRON_11B = shlex.split(
    "--distributed-world-size 8 --memory-efficient-fp16 --num-workers 2 --model-parallel-size 8 "
    "--criterion vocab_parallel_cross_entropy --task language_modeling --sample-break-mode none "
    "--tokens-per-sample 1024 --arch transformer_lm_megatron_11b --share-decoder-input-output-embed "
    "--optimizer adam --adam-betas '(0.9, 0.98)' --adam-eps 1e-08 --clip-norm 0.0 --lr-scheduler inverse_sqrt "
    "--lr 0.00015 --warmup-updates 3000 --weight-decay 0.01 --dropout 0.1 --attention-dropout 0.1 --batch-size 2 "
    "--max-update 300000"
)
SMALL = shlex.split("--decoder-layers 1 --decoder-embed-dim 16 --decoder-ffn-embed-dim 32 --decoder-attention-heads 2")

HYDRA_CONFIG = """\
# @package _group_
defaults:
  - model: transformer_lm/transformer_lm_gpt
  - bpe: null
hydra:
  run:
    dir: .
common:
  fp16: true
  bf16: false
  log_format: json
  model_parallel_size: 2
distributed_training:
  ddp_backend: legacy_ddp
  distributed_world_size: 8
task:
  _name: language_modeling
  data: ???
  tokens_per_sample: 512
  max_target_positions: 600
criterion: cross_entropy
dataset:
  max_tokens: 2048
  batch_size: null
  batch_size_valid: ${dataset.batch_size}
optimization:
  max_update: 5e4
  lr: [0.0005]
  update_freq: [16]
optimizer:
  _name: adam
  adam_betas: (0.9,0.98)
  adam_eps: 1e-06
  lr: ${optimization.lr}
lr_scheduler:
  _name: inverse_sqrt
  warmup_init_lr: -1
model:
  decoder_embed_dim: 768
  decoder_output_dim: 768
  activation_dropout: 0.0
  relu_dropout: 0.2
  adaptive_input: false
  adaptive_softmax_cutoff: null
  adaptive_softmax_factor: 4
  decoder_layerdrop: 0
"""


def read(command):
    return recipe(*shlex.split(command))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "bin -a gpt2 --max-sentences 4 --wd 0.1 --mu 7",
            "data=bin arch=gpt2 batch_size=4 weight_decay=0.1 max_update=7",
        ),
        ("--fp16 a/lang=en:b --no-save", "precision=fp16 data=a/lang=en:b no_save=true"),
        ("--memory-efficient-bf16 --cpu", "precision=bf16 memory_efficient=true devices=cpu"),
        ("--fp16 precision=auto", "precision=auto"),
        ("--fp16 common.fp16=false", ""),
        ("--model-parallel-size 4", "model_parallel_size=4 distributed_world_size=4"),
        ("--relu-dropout 0.2", "activation_dropout=0.2"),
        ("--sentencepiece-model a.model --bpe sentencepiece", "bpe=a.model"),
        ("--lr-scheduler inverse_sqrt --min-lr 1e-9", "lr_scheduler=inverse_sqrt stop_min_lr=1e-9"),
        ("--warmup-init-lr -1 --sampling --sampling-topk -1 --sampling-topp 0.9", "top_p=0.9"),
        ("--sampling-topk 5 --max-len-b 7 --sample-prompt 'a = b'", "top_k=5 max_new_tokens=7 'sample_prompt=a = b'"),
        ("--patience -1 --best-checkpoint-metric loss --restore-file checkpoint_last.pt --num-workers 0", ""),
        ("task=language_modeling +optimization.update_freq=[2] model=transformer_lm/gpt2", "update_freq=2 arch=gpt2"),
    ],
)
def test_fairseqs_spellings(theirs, ours):
    assert read(theirs).settings == read(ours).settings


def test_the_path_of_fairseq_eval_lm_is_the_checkpoint():
    assert split_words(["bin", "--path", "model.pt"], ["checkpoint"])[0] == {"checkpoint": "model.pt"}


def test_both_eras_of_the_cosine_flags_are_one_schedule():
    old, new = recipe(*GPT2_BIG), read("--lr-scheduler cosine --lr 1 --min-lr 1e-4 --stop-min-lr 1e-9 --max-update 9")
    for settings in (old.settings, new.settings):
        optimization = settings.optimization
        assert (optimization.lr, settings.lr_scheduler.min_lr, optimization.stop_min_lr) == ((1.0,), 1e-4, 1e-9)
    assert "lr=1.0, min_lr=0.0001, stop_min_lr=1e-09" in old.notes(1)[0]
    assert new.notes(1) == []


def test_notes_name_the_unneeded_flags_and_a_missing_world_size():
    _, unneeded, world_size = recipe(*GPT2_BIG).notes(devices=3)
    assert "--ddp-backend" in unneeded and "--distributed-world-size 3" in world_size
    (unneeded,) = recipe(*MEGATRON_11B).notes(devices=3)
    assert "--num-workers" in unneeded
    assert read("recipe=tiny --fp16").notes(devices=3) == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--task translation", "--task translation is not supported"),
        ("--criterion adaptive_loss", "--criterion adaptive_loss is not supported"),
        ("--decoder-layerdrop 0.1", "--decoder-layerdrop 0.1 is not supported"),
        ("--layernorm-embedding bin", "--layernorm-embedding is not supported"),
        ("--restore-file model.pt", "finetune_from_model"),
        ("--decoder-embed-dim 64 --decoder-input-dim 32", "--decoder-input-dim 32 is not supported"),
        ("--max-lr 1 --lr-scheduler inverse_sqrt", "--max-lr belongs to lr_scheduler=cosine"),
        ("--lr-scheduler tri_stage", "lr_scheduler=tri_stage is not valid"),
        ("--encoder-layers 3", "Unknown setting encoder_layers"),
        ("--fp-16", "Did you mean fp16"),
        ("fp16=perhaps", "true or false"),
        ("bin other", "Cannot read 'other'"),
        ("--bpe fastbpe", "--bpe fastbpe is not supported"),
        ("--config-dir configs", "needs --config-name"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(command, message):
    with pytest.raises(UserError, match=message):
        read(command)


def test_a_flag_has_one_fate():
    tables = (fairseq_flags.SHORTHANDS, fairseq_flags.DEPENDENT, fairseq_flags.REASONS, fairseq_flags.LIMITS)
    names = [*map(short_name, FIELDS), *fairseq_flags.RENAMED, *(name for table in tables for name in table)]
    assert len(set(names)) == len(names)


def test_a_hydra_config_is_a_recipe(tmp_path):
    (tmp_path / "lm.yaml").write_text(HYDRA_CONFIG)
    loaded = read(f"--config-dir {tmp_path} --config-name lm task.data=bin model.decoder_embed_dim=48")
    expected = read(
        "data=bin arch=transformer_lm_gpt precision=fp16 model_parallel_size=2 distributed_world_size=8 "
        "tokens_per_sample=512 max_target_positions=600 max_tokens=2048 max_update=50000 lr=5e-4 update_freq=16 "
        "adam_betas=0.9,0.98 adam_eps=1e-6 lr_scheduler=inverse_sqrt decoder_embed_dim=48 activation_dropout=0.2"
    )
    assert loaded.settings == expected.settings
    assert all(flag in " ".join(loaded.notes(1)) for flag in ("--log-format", "--ddp-backend"))
    with pytest.raises(UserError, match="leaves data open"):
        read(f"recipe={tmp_path / 'lm.yaml'}")
    (tmp_path / "lm.yaml").write_text(HYDRA_CONFIG.replace("adaptive_input: false", "adaptive_input: true"))
    with pytest.raises(UserError, match=r"In .*lm\.yaml: fairseq's --adaptive-input is not supported"):
        read(f"recipe={tmp_path / 'lm.yaml'}")
    (tmp_path / "lm.yaml").write_text("optimizer:\n  weight_decay: ${optimization.lr}\n")
    with pytest.raises(UserError, match="does not resolve"):
        read(f"recipe={tmp_path / 'lm.yaml'}")


@pytest.mark.parametrize("page", ["settings.md", "fairseq.md"])
def test_the_manual_lists_what_the_code_has(page):
    text = (ROOT / "docs" / page).read_text()
    assert text == manual(text), "Run python -m mpipe.config.reference docs/settings.md docs/fairseq.md"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fairseq")
    base = [DATA_BIN, *SMALL, "devices=cpu,cpu"]
    lines = [*base, "sample_break_mode=eos", "dropout=0", "lr=0.01", "stages=1", "tensor_parallel=1"]
    by_tokens = [*lines, "max_tokens=40", "update_freq=3", "max_epoch=2"]
    whole = [*lines, "batch_size=34", "max_update=2", "replicas=1"]
    cases = {
        "gpt2_big": [*GPT2_BIG, *base, "--max-update", "2", "stages=2"],
        "megatron_11b": [*MEGATRON_11B, *base, "--max-update", "2", "tensor_parallel=2"],
        "one_device": [*by_tokens, "replicas=1"],
        "stopped": [*by_tokens, "replicas=2", "max_update=1", f"save_dir={folder / 'resumed'}"],
        "resumed": [*by_tokens, "stages=2"],
        "by_token": whole,
        "by_sentence": [*whole, "--sentence-avg", "--lr", "0.01,0.001", "--stop-min-lr", "0.001", "max_update=9"],
        "at_the_floor": [*whole, "--fp16", "fp16_init_scale=4e9", "--threshold-loss-scale", "1e9"],
    }
    return run_cases(folder, 2, {name: Case(words) for name, words in cases.items()})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rates"), [("gpt2_big", [1e-7, 6.259999375e-05]), ("megatron_11b", [0, 5e-8])])
def test_the_published_commands_train(runs, name, rates):
    run = runs[name]
    assert [line["lr"] for line in run.updates] == pytest.approx(rates, rel=1e-9)  # From fairseq's own schedulers.
    assert all(line["loss_scale"] and 4 < line["loss"] < 7 for line in run.updates)
    assert "valid_loss" in run.lines[-1]
    assert (run.folder / "checkpoints/update-00000002/dict.txt").read_bytes() == (DATA_BIN / "dict.txt").read_bytes()


@pytest.mark.slow
def test_mixed_lengths_train_alike_on_any_split_and_across_a_resume(runs):
    alone, resumed = runs["one_device"], runs["resumed"]
    assert sum(line["tokens"] for line in alone.updates) == 2 * sum(map(len, expected_items()["train"]))
    for key in ("tokens", "loss", "grad_norm", "valid_loss"):
        ours, theirs = ({line["update"]: line[key] for line in run.lines if key in line} for run in (resumed, alone))
        assert {update: ours[update] for update in theirs} == pytest.approx(theirs, rel=1e-5)


@pytest.mark.slow
def test_sentence_avg_divides_by_samples_and_stop_min_lr_ends_the_run(runs):
    by_token, by_sentence = runs["by_token"].updates, runs["by_sentence"].updates
    assert by_sentence[0]["loss"] == pytest.approx(by_token[0]["loss"], rel=1e-6)
    assert by_sentence[0]["grad_norm"] == pytest.approx(by_token[0]["grad_norm"] * 231 / 34, rel=1e-5)
    assert [line["lr"] for line in by_sentence] == [0.01, 0.001]


@pytest.mark.slow
def test_overflows_at_the_threshold_do_not_go_on_for_ever(runs):
    assert "100 batches in a row at threshold_loss_scale=1e+09" in runs["at_the_floor"].error
