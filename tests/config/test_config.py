import pytest

from mpipe.config.keys import FIELDS, short_name, split_words
from mpipe.config.recipe import load_recipe, shipped_recipes, to_yaml
from mpipe.errors import UserError
from mpipe.jobs.text_job import TextJob, check_recipe


def recipe(*words):
    arguments, overrides = split_words(words, ["recipe"])
    return load_recipe(arguments.get("recipe"), overrides)


def architecture(*words):
    return TextJob.draft(recipe(*words), resuming=False).architecture


def test_a_reference_is_skipped_only_where_it_repeats_a_setting(tmp_path):
    (tmp_path / "same.yaml").write_text("lr_scheduler: {total_num_update: '${optimization.max_update}'}")
    (tmp_path / "other.yaml").write_text("model: {dropout: 0.3, attention_dropout: '${model.dropout}'}")
    assert load_recipe(str(tmp_path / "same.yaml"), {}).settings.lr_scheduler.total_num_update is None
    with pytest.raises(UserError, match="does not resolve"):
        load_recipe(str(tmp_path / "other.yaml"), {})


def test_every_last_name_is_unique():
    assert len({short_name(key) for key in FIELDS}) == len(FIELDS)


@pytest.mark.parametrize(
    "words",
    [
        ["update_freq=4"],
        ["optimization.update_freq=4"],
        ["--update-freq", "4"],
        ["--update-freq=4"],
        ["update_freq=[4]"],
    ],
)
def test_spellings_of_one_setting(words):
    assert recipe("update_freq=9", *words).settings.optimization.update_freq == (4,)


def test_values_as_people_type_them():
    words = ["optimizer=adamw", "--adam-betas", "(0.9, 0.98)", "--no-save", "lr=1e-4", "recompute=none", "data=2024"]
    settings = recipe("recipe=gpt2", *words, "finetune_from_model=null", "host_memory=1.5GiB").settings
    assert (settings.optimizer.name, settings.optimizer.adam_betas) == ("adamw", (0.9, 0.98))
    assert (settings.checkpoint.no_save, settings.checkpoint.finetune_from_model) == (True, None)
    assert (settings.optimization.lr, settings.task.data) == ((1e-4,), "2024")
    assert (settings.parallel.recompute, settings.parallel.host_memory) == ("none", 3 * 2**29)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_extends_another_and_the_command_line_wins(tmp_path, encoding):
    (tmp_path / "base.yaml").write_text("extends: tiny\noptimization:\n  lr: 5e-4\n  max_update: 7\nmodel:\n")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\r\nmax_update: 8\r\noptimizer: adam\r\n", encoding)
    loaded = recipe("clip_norm=0", f"recipe={tmp_path / 'mine.yaml'}")
    options = loaded.settings.optimization
    assert (options.lr, options.max_update, options.clip_norm) == ((5e-4,), 8, 0)
    assert (loaded.settings.optimizer.name, loaded.settings.model.decoder_layers) == ("adam", 4)
    assert str(loaded.save_dir) == "runs/mine"


@pytest.mark.parametrize(
    ("words", "samples"),
    [
        (["batch_size=11", "update_freq=3"], 33),
        (["max_tokens=2048"], 2),
        (["max_tokens=11264"], 8),
        (["max_tokens=4096", "batch_size=3"], 3),
        (["batch_size=2", "distributed_world_size=8", "model_parallel_size=2"], 8),
        (["recipe=megatron_11b"], 512),
    ],
)
def test_the_size_of_an_update(words, samples):
    assert TextJob.draft(recipe(*words), resuming=False).workload.samples == samples


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["updat_freq=2"], "Did you mean update_freq"),
        (["model.lr=2"], "Did you mean optimization.lr"),
        (["recipie=tiny"], "Did you mean recipe"),
        (["recipe=gpt2-big"], "Did you mean gpt2_big"),
        (["lr", "=", "3"], "key=value"),
        (["--lr"], "needs a value"),
        (["batch_size=0"], "batch_size=0 is not valid"),
        (["lr=nan"], "lr=nan is not valid"),
        (["dropout=1"], "less than 1"),
        (["precision=half"], "'fp16'"),
        (["stages=two"], "stages=two is not valid"),
        (["host_memory=lots"], "such as 600MiB"),
        (["max_tokens=100"], "less than one sample"),
        (["lr_scheduler=cosine"], "needs a length"),
        ([], "Set batch_size or max_tokens"),
        (["recipe=tiny", "arch=gpt_2"], "Did you mean gpt2"),
        (["recipe=tiny", "data=/no/such/file"], "does not exist"),
        (["recipe=gpt2_big", "decoder_embed_dim=64"], "does not divide"),
        (["recipe=gpt2", "decoder_layers=2"], "finetune_from_model=null"),
        (["recipe=gpt2", "arch=gpt2_xl"], "finetune_from_model=null"),
        (["recipe=gpt2", "tokens_per_sample=2048"], "1024 positions"),
        (["recipe=gpt2", "finetune_from_model=./no/such/folder"], "neither a folder nor"),
        (["recipe=gpt2", "finetune_from_model=nobody/nothing"], "Cannot get config.json"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(UserError, match=message):
        check_recipe(recipe(*words))
        architecture(*words)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("- lr", "key: value"),
        ("model:\n\tdropout: 0", "line 2"),
        ("modle:\n  dropout: 0", "Did you mean model"),
        ("model:\n  dropout: 0\nmodel:\n  arch: gpt2", "model appears twice"),
        ("lr: 1\noptimization:\n  lr: 2", "set twice"),
        ("extends: bad.yaml", "extends itself"),
        ("fp16: &a [&b [1, 1], *b, [*b, *b]]", "a value or a plain list"),
        ("format_version: 2", "newer format"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
        pytest.param("lr: " + "[" * 5000, "nests deeper", id="deep"),
        pytest.param("#" * 2**21, "larger than the limit", id="large"),
    ],
)
def test_bad_recipe_files_are_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        recipe(f"recipe={tmp_path / 'bad.yaml'}")


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_plans_with_no_network_and_survives_being_written_out(name, tmp_path):
    job = TextJob.draft(recipe(f"recipe={name}"), resuming=False, only_plans=True)
    assert job.recipe.settings.common.precision == "auto"
    (tmp_path / "recipe.yaml").write_text(to_yaml(job.resolved_settings))
    again = TextJob.draft(recipe(f"recipe={tmp_path / 'recipe.yaml'}"), resuming=False, only_plans=True)
    assert (again.architecture, again.resolved_settings) == (job.architecture, job.resolved_settings)


def test_the_large_recipes_are_the_published_models():
    counts = {"gpt2": 124_439_808, "gpt2_xl": 1_557_611_200, "gpt2_big": 1_636_406_400, "megatron_11b": 11_032_246_272}
    assert {name: architecture(f"recipe={name}").count_parameters() for name in counts} == counts


def test_a_shape_on_the_command_line_resizes_a_recipe():
    assert architecture("recipe=gpt2_big", "decoder_layers=2").layers == 2
    resized = architecture("recipe=gpt2", "finetune_from_model=null", "decoder_embed_dim=24", "tokens_per_sample=2048")
    assert (resized.dim, resized.ffn_dim, resized.max_positions) == (24, 96, 2048)
    assert architecture("recipe=gpt2", "decoder_layers=12", "dropout=0").dropout == 0
