"""What each release stored still opens, and predicts what it did."""

import copy
import io
import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

import fmpgnn
from fmpgnn import FLodeConv, FMPODEBlock, FramletConv, models
from fmpgnn.experiments import load_model, load_settings, read_graph, read_tables, train, tune
from fmpgnn.experiments.cli import main
from fmpgnn.experiments.settings import MODELS, make_settings
from fmpgnn.experiments.settings.models import applicable
from support import perturbed

STORED = Path(__file__).parent / "stored"
FORMATS = ("format-1", "format-2")
QUICK = {"runs": 2, "num_epochs": 6, "hidden_channels": 8, "progress": False}
STATE_DICTS = {name: torch.load(STORED / name / "state-dicts.pt") for name in FORMATS}
OLD = STATE_DICTS["format-1"]
# Their keys and shapes are the same in both formats, so only torch's mark tells the formats apart.
ALIKE = {
    "FMPODEBlock(4)",
    "FMPODEBlock(-1, source=True)",
    "FMPODEBlock(4, learn_time=True)",
    "FMPODEBlock(4, method='rk4')",
    "FrameletShrinkConv(4, 3, levels=3)",
    "FLodeConv(4, step_size=0.3)",
    "FMPode(4, 6, 3)",
    "torch.nn.ModuleList([FramletConv(4), FMPODEBlock(4), FLodeConv(4)])",
}

pytestmark = pytest.mark.filterwarnings("ignore:this state dict has the defaults")
formats = pytest.mark.parametrize("file_format", FORMATS)
old_lines = pytest.mark.parametrize("line", OLD["lines"])


def build(line):
    return eval(line, {"torch": torch} | vars(fmpgnn) | vars(models)).eval()


def output(module, device="cpu"):
    x = OLD["x"].to(device)
    for layer in module if isinstance(module, torch.nn.ModuleList) else [module]:
        x = layer(x, OLD["edge_index"].to(device))
    return x.cpu()


def assert_predicts(module, line, file_format="format-1", device="cpu"):
    expected = STATE_DICTS[file_format]["lines"][line]["output"]
    torch.testing.assert_close(output(module, device), expected, atol=1e-4, rtol=1e-4)


def loaded(line, state_dict=None, **options):
    module = build(line)
    # A copy, since torch writes assign=True into the dict's marks, and then shares its tensors.
    module.load_state_dict(copy.deepcopy(state_dict or OLD["lines"][line]["state_dict"]), **options)
    return module


def through_a_file(content):
    file = io.BytesIO()
    torch.save(content, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@formats
@old_lines
def test_a_state_dict_predicts_in_a_module_built_by_the_same_line(line, file_format, device):
    module = build(line).to(device)
    module.load_state_dict(STATE_DICTS[file_format]["lines"][line]["state_dict"])
    assert_predicts(module, line, file_format, device)


@old_lines
def test_a_module_that_has_run_migrates_too(line):
    module = build(line)
    output(module)
    module.load_state_dict(OLD["lines"][line]["state_dict"])
    assert_predicts(module, line)


@old_lines
def test_a_migrated_module_can_be_stored_again(line):
    module = loaded(line)
    assert_predicts(loaded(line, through_a_file(module.state_dict())), line)
    assert_predicts(copy.deepcopy(module), line)
    assert_predicts(loaded(line, assign=True), line)


@old_lines
def test_a_migrated_module_takes_a_new_state_dict_again(line):
    module = loaded(line)
    module.load_state_dict(STATE_DICTS["format-2"]["lines"][line]["state_dict"])
    assert_predicts(module, line, "format-2")


@pytest.mark.parametrize(
    ("line", "file_format"),
    [(line, name) for line in OLD["lines"] for name in FORMATS if name == "format-2" or line not in ALIKE],
)
def test_a_state_dict_copied_key_by_key_is_told_by_its_keys(line, file_format):
    assert_predicts(
        loaded(line, dict(STATE_DICTS[file_format]["lines"][line]["state_dict"])), line, file_format
    )


@pytest.mark.parametrize(
    ("line", "today"),
    [
        ("FramletConv(4, 3)", "FramletConv(4, 3, bank='haar', mixing='full')"),
        ("FMPODEBlock(4)", "FMPODEBlock(4, time=1.0)"),
        ("FrameletShrinkConv(4, 3)", "FrameletShrinkConv(4, 3, init='identity', levels=2, dilation=0.0)"),
        ("FLodeConv(4)", "FLodeConv(4, init='normal', steps=1)"),
        ("FMPmlp(4, 6, 3)", "FMPmlp(4, 6, 3, update='mlp')"),
        ("FMPode(4, 6, 3)", "FMPode(4, 6, 3, time=1.0)"),
        (
            "FLode(4, 6, 3)",
            "FLode(4, 6, 3, init='normal', steps=1, readout='abs', "
            "decoder_layers=2, input_dropout=0.0, decoder_dropout=0.0)",
        ),
    ],
)
def test_the_changelogs_keywords_need_no_migration(line, today):
    state_dict = OLD["lines"][line]["state_dict"]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_predicts(loaded(today, state_dict), line)
        assert_predicts(loaded(today, dict(state_dict)), line)


def test_migrating_names_the_keywords_and_keeps_hooks_and_the_random_stream():
    layer, calls = FramletConv(4, 3), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="FramletConv now runs with bank='haar', mixing='full'"):
        layer.load_state_dict(OLD["lines"]["FramletConv(4, 3)"]["state_dict"])
    assert torch.equal(state, torch.get_rng_state())
    assert_predicts(layer, "FramletConv(4, 3)")
    assert calls == [1]


def test_a_state_dict_that_fits_neither_format_changes_nothing():
    layer = FramletConv(4, 5)
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(OLD["lines"]["FramletConv(4, 3)"]["state_dict"])
    assert (layer.mixing, layer.theta.shape) == ("gated", (3, 4, 5))


@pytest.mark.parametrize("kind", [FramletConv, FMPODEBlock, FLodeConv])
def test_subclasses_migrate_too(kind):
    class Own(kind):
        def __init__(self):
            super().__init__(4)

    line, layer = f"{kind.__name__}(4)", Own()
    layer.load_state_dict(OLD["lines"][line]["state_dict"])
    assert type(layer) is Own
    assert_predicts(layer, line)


@pytest.mark.parametrize(
    "file", [*(f"{name}/whole-modules.pt" for name in FORMATS), "format-2/deep-modules.pt"]
)
def test_whole_modules_predict_and_train(file):
    stored = torch.load(STORED / file, weights_only=False)
    for module, expected in zip(stored["modules"], stored["outputs"], strict=True):
        twin = through_a_file(module)
        perturbed(twin).reset_parameters()
        twin.load_state_dict(module.state_dict())
        for each in (module, twin):
            out = each(stored["x"], stored["graph"])
            torch.testing.assert_close(out, expected, atol=1e-5, rtol=0)
            out.abs().sum().backward()


def stored_graph():
    content = torch.load(STORED / "format-1" / "predictions.pt")
    return Data(**{key: value for key, value in content.items() if key not in MODELS})


@formats
@pytest.mark.parametrize("model", ["fmp-mlp", "fmp-ode", "flode", "gcn"])
def test_model_files_predict(model, file_format, tmp_path):
    expected = torch.load(STORED / file_format / "predictions.pt")[model]
    classifier = load_model(STORED / file_format / f"{model}.pt")
    classifier.save(tmp_path / "again.pt")
    for each in (classifier, load_model(tmp_path / "again.pt")):
        torch.testing.assert_close(each.predict(stored_graph()), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("file_format", "prefix", "study", "options"),
    [
        ("format-1", "", "study.db", {}),
        ("format-1", "fmp-mlp-", "paper-studies.db", {"model": "fmp-mlp", "paper": True}),
        ("format-1", "flode-", "paper-studies.db", {"model": "flode", "paper": True}),
        ("format-2", "", "study.db", {"model": "flode"}),
        ("format-3", "", "study.db", {"model": "deep-fmp"}),
    ],
)
def test_results_presets_and_studies_open(file_format, prefix, study, options, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(STORED / file_format, tmp_path / "stored"))
    result = json.loads((folder / f"{prefix}result.json").read_text())
    settings = load_settings(folder / f"{prefix}result.json")
    assert make_settings(**settings).to_json().items() >= applicable(result["settings"]).items()
    again = train(stored_graph(), runs=1, progress=False, **settings)
    assert again["runs"][0]["val"] == result["runs"][0]["val"]

    monkeypatch.setattr("fmpgnn.experiments.training.tuning.fit", None)  # The study must hold both trials.
    found = tune(stored_graph(), trials=2, study=folder / study, **QUICK, **options)
    preset = folder / f"{prefix}preset.json"
    assert found["val_mean"] == json.loads(preset.read_text())["val_mean"]
    assert make_settings(**found["settings"]) == make_settings(**load_settings(preset))


@pytest.mark.parametrize("file_format", ["format-2", "format-3"])
def test_a_model_of_tables_predicts(file_format):
    model, tables = (
        load_model(STORED / file_format / "table-model.pt"),
        Path(__file__).parents[2] / "examples/tables",
    )
    data = read_tables(tables / "nodes.csv", tables / "edges.csv", encoding=model.encoding)
    expected = torch.load(STORED / file_format / "table-predictions.pt")
    torch.testing.assert_close(model.predict(data), expected, atol=1e-4, rtol=0)


def test_pickled_classifiers_predict_on_a_saved_table(tmp_path):
    data = read_graph(STORED / "format-2" / "table-graph.pt")
    for model, expected in torch.load(STORED / "format-2" / "classifiers.pt", weights_only=False).values():
        model.save(tmp_path / "again.pt")
        for each in (model, load_model(tmp_path / "again.pt")):
            torch.testing.assert_close(each.predict(data), expected, atol=1e-4, rtol=0)


def test_a_file_from_a_later_release_is_refused(tmp_path):
    path = tmp_path / "preset.json"
    path.write_text(json.dumps({"format": 4, "settings": {}}))
    with pytest.raises(SystemExit, match="format 4, from a newer fmpgnn"):
        main(["train", "--preset", str(path)])
