"""Users' own graphs on the command line: tables and files of arrays in, their own words out."""

import csv
import datetime
import gzip
import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from torch_geometric.data import Data

from fmpgnn.experiments import load_model, read_graph, read_tables, train, tune
from fmpgnn.experiments.cli import main
from fmpgnn.experiments.data.targets import task_of
from fmpgnn.experiments.settings import MODELS, make_settings
from fmpgnn.experiments.training.objectives import Objective
from fmpgnn.experiments.training.task import make_task

NODES = "id,age,income,city,kind\n007,41,1200.5,Köln,spy\n7,29,980.25,Oslo,cook\nx,,15000,Köln,\n"
EDGES = "source,target,weight\n007,x,0.5\n7,007,2\n"
QUICK = "--runs 1 --num_epochs 60 --model deep-fmp --input_dropout 0 --dropout 0 --save model.pt"


@pytest.fixture(autouse=True)
def folder(isolated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FMPGNN_CACHE", str(tmp_path / "cache"))


def write(name, text):
    with open(name, "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    return name


def read(nodes=NODES, edges=EDGES, target="kind", **options):
    return read_tables(write("nodes.csv", nodes), write("edges.csv", edges), target, **options)


def assert_clean(data):
    ages, incomes = torch.tensor([41.0, 29, 35]), torch.tensor([1200.5, 980.25, 15000])
    columns = [
        (ages - 35) / 6,
        [0, 0, 1],
        (incomes - incomes.mean()) / incomes.std(correction=0),
        [1, 0, 1],
        [0, 1, 0],
    ]
    torch.testing.assert_close(
        data.x, torch.stack([torch.as_tensor(column).float() for column in columns], 1)
    )
    assert (data.ids, data.y.tolist(), data.encoding.outputs) == (
        ["007", "7", "x"],
        [1, 0, -1],
        ["cook", "spy"],
    )
    assert (data.edge_index.tolist(), data.edge_weight.tolist()) == ([[0, 1], [2, 0]], [0.5, 2])


def european(text):
    return text.replace(",", ";").replace(".", ",")


SAVED_AS = {
    "clean": lambda text: text,
    "semicolons and decimal commas": european,
    "thousands": lambda text: european(text).replace("1200", "1.200").replace("15000", "15.000"),
    "quoted thousands": lambda text: text.replace("1200.5", '"1,200.5"'),
    "tabs": lambda text: text.replace(",", "\t"),
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "capitals": lambda text: text.replace(header := text.split()[0], header.upper()),
    "spaces": lambda text: text.replace(",", " , "),
    "empty rows": lambda text: text.replace("\n", "\n\n  \n" + "," * text.split()[0].count(",") + "\n"),
    "a title": lambda text: '"Staff, by id"\n\n' + text,
    "Excel's hint": lambda text: "sep=;\n" + european(text),
    "an empty column": lambda text: text.replace("\n", ",\n"),
    "a word for a gap": lambda text: text.replace("x,,", "x,N/A,"),
    "spaces before quotes": lambda text: text.replace(",spy", ', "spy"').replace(",x,", ', "x",'),
    "a line break in the header": lambda text: text.replace("income", '"income\n(net)"'),
    "no last line break": str.rstrip,
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form):
    assert_clean(read(SAVED_AS[form](NODES), SAVED_AS[form](EDGES)))


def test_parquet():
    nodes = {"ID": ["007", "7", "x"], "age": [41, 29, None], "income": [1200.5, 980.25, 15000.0]}
    nodes |= {"city": pa.array(["Köln", "Oslo", "Köln"]).dictionary_encode(), "kind": ["spy", "cook", None]}
    pyarrow.parquet.write_table(pa.table(nodes | {"__index_level_0__": [5, 6, 9]}), "nodes.parquet")
    assert_clean(read_tables("nodes.parquet", write("edges.csv", EDGES), "kind"))
    pyarrow.parquet.write_table(pa.table({"source": [7, 8], "target": [7, 7]}), "edges.parquet")
    with pytest.raises(ValueError, match="edges.parquet, row 2, column 'source': '8' is not an id"):
        read_tables("nodes.parquet", "edges.parquet", "kind")


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        (NODES + "\n7,1,2,Oslo,spy\n", EDGES, "nodes.csv, line 6, column 'id': '7' is repeated from line 3"),
        (NODES.replace("Oslo", '"Os\nlo"') + ",1,2,,\n", EDGES, "line 6, column 'id': an empty cell"),
        (NODES, "Links\n" + EDGES + " \n07,x,1\n", "edges.csv, line 6, column 'source': '07' is not an id"),
        (NODES, EDGES + "7,x,-1\n", "line 4, column 'weight': '-1' is no weight"),
        (NODES, EDGES + "7,x,\n", "line 4, column 'weight': an empty cell"),
        (NODES, EDGES + "7,x\n", "line 4: 2 cells, but the header has 3"),
        (NODES, "when,who,whom\n1,7,x\n", "has 'when', 'who', 'whom'; name the edges' two ends with --ends"),
        (NODES.replace("id,", "agent,"), EDGES, "has 'agent', 'age', .* with --id"),
        (NODES, "source,target\n", "edges.csv has a header, but no edges"),
        (NODES, "# Nothing was exported.\n", "edges.csv"),
        (NODES, EDGES + "7,y,1\nz,7,1\n", "2 of 4 edges have an unknown end; pass --drop_unknown"),
        (NODES, "# Links\n7 x\n\n# More\n7 x 007\n", "line 5: 3 cells"),
        (NODES, "7 x\n\n# More\n7 y\n", "line 4, column '2': 'y' is not an id"),
        (NODES, "7,x\n# More\n\n7,y\n", "line 4, column '2': 'y' is not an id"),
        (NODES.replace("41", "2024-01-31"), EDGES, "line 3, column 'age': '29' is not a date"),
        (NODES.replace("41", "2024-02-30").replace("29", ""), EDGES, "'2024-02-30.*in no calendar"),
        (NODES.replace("41", "01/02/2024").replace("29", "02/01/2024"), EDGES, "line 2, column 'age'"),
        (NODES, 'source,target,note\n7,x,"a\n007,x,b\n', "line 2: a quote opens"),
        (NODES, "source\ttarget\tweight\n7\tx\t1.500\n", "may be a fraction or thousands"),
        (NODES.replace("cook", "Spy"), EDGES, "line 3, column 'kind': 'Spy' is spelled 'spy' elsewhere"),
        (NODES.replace("Oslo", "Ko\u0308ln"), EDGES, "line 3, column 'city'.*--categories city"),
        (NODES + "Total,70,17180.75,,\n", EDGES, "looks like a sum"),
        (NODES, "", "edges.csv is empty"),
        (NODES, "source;target;weight\n7;x;1.500\n", "'1.500' may be a fraction or thousands"),
        (NODES.replace("29", "2 9 kg"), EDGES, "line 3, column 'age': '2 9 kg' is not a plain number"),
        (NODES.replace("41", "41%").replace("29", "29%"), EDGES, "line 2, column 'age': '41%'"),
        (NODES.replace("29", "inf"), EDGES, "line 3, column 'age'"),
        (NODES.replace("city", "AGE"), EDGES, "two columns called 'AGE'"),
        (NODES.replace("city", ""), EDGES, "column 4 of nodes.csv has no name"),
        (NODES.replace("cook", "NA"), EDGES, "line 3, column 'kind': 'NA' may be a class or a gap"),
        (NODES.replace("city", "split"), EDGES, "'Köln' is not train, val or test"),
        (NODES.encode("cp1252"), EDGES, "not UTF-8"),
        (NODES.encode("utf-16"), EDGES, "not UTF-8"),
        (b"PAR1 and no more", EDGES, "nodes.csv cannot be read"),
        (NODES.split()[0] + "\n", EDGES, "no nodes"),
    ],
)
def test_mistakes_name_their_place(nodes, edges, message):
    with pytest.raises(ValueError, match=message):
        read(nodes, edges)


EDGE_LISTS = {
    "no header": "007,x\n7,007\n",
    "spaces": "007  x \n 7\t007\n",
    "spaces and a header": "From To\n007 x\n7 007\n",
    "comments": "# A graph, directed\n# Nodes: 3 Edges: 2\n007\tx\n# The rest\n7\t007\n",
    "a header in a comment": "# FromNodeId\tToNodeId\n007\tx\n7\t007\n",
    "comments and spaces": "% sym unweighted\n% 2 3 3\n007 x 1 99\n% The rest\n7 007 1 98\n",
    "any two names": "caller;callee\n007;x\n7;007\n",
    "decorated names": "~id,~to,~from\n1,x,007\n2,007,7\n",
}


@pytest.mark.parametrize("form", EDGE_LISTS)
def test_edge_lists_as_they_come(form):
    assert read(edges=EDGE_LISTS[form]).edge_index.tolist() == [[0, 1], [2, 0]]


def test_an_edge_between_nodes_with_a_headers_names_is_no_header():
    assert read("id,kind\nu,a\nv,b\n", "u v\nv u\n").num_edges == 2
    data = read("id,kind\n1,a\n2,b\n", "1 2\n2 2\n")
    assert read("id\n1\n2\n", "1 2\n2 2\n", encoding=data.encoding).num_edges == data.num_edges == 2


def test_gzip_and_a_damaged_archive():
    nodes, edges = (gzip.compress(text.encode()) for text in (NODES, EDGES))
    assert_clean(read_tables(write("nodes.csv.gz", nodes), write("edges.csv.gz", edges), "kind"))
    with pytest.raises(ValueError, match="edges.csv.gz cannot be read"):
        read_tables("nodes.csv.gz", write("edges.csv.gz", edges[:-12]), "kind")


def test_named_columns_are_saved_with_the_model(capsys):
    write("nodes.csv", "who,age,kind\n" + "".join(f"n{i},{i},{'ab'[i % 2]}\n" for i in range(20)))
    write("edges.csv", "minutes,callee,caller\n3,n1,n0\n4,stranger,n0\n5,n2,n3\n")
    tables = "--nodes nodes.csv --edges edges.csv --drop_unknown"
    main(f"train {tables} --target kind --id who --ends caller callee --weight minutes {QUICK}".split())
    main(f"predict model.pt {tables}".split())
    assert capsys.readouterr().err.count("read 20 nodes and 2 edges") == 2
    data = read_tables("nodes.csv", "edges.csv", drop_unknown=True, encoding=load_model("model.pt").encoding)
    assert (data.edge_index.tolist(), data.edge_weight.tolist()) == ([[0, 3], [1, 2]], [3, 5])


def test_no_edge_may_be_left_to_drop():
    with pytest.raises(ValueError, match="1 of 1 edges have an unknown end; check --id"):
        read(edges="source,target\na,b\n", drop_unknown=True)


def test_without_features_the_degree_serves():
    data = read("node kind\n007 a\n7 b\nx a\n")
    assert data.x.flatten().tolist() == pytest.approx([2**0.5, -(0.5**0.5), -(0.5**0.5)])
    both_ways = read("node\n007\n7\nx\n", EDGES + "x,007,1\n", encoding=data.encoding)
    assert torch.equal(both_ways.x, data.x)


def test_dates_count_in_days():
    data = read(column_table(["2024-02-28", "2024-03-01T12:00:00.5", "2024-03-01 14:00+02:00"]))
    (column,) = data.encoding.features
    assert ((data.x[:, 0] - data.x[0, 0]) * column["scale"]).tolist() == pytest.approx([0, 2.5, 2.5])
    table = {"id": ["007", "7", "x"], "size": [datetime.date(2024, 2, 28), None, datetime.date(1, 1, 1)]}
    pyarrow.parquet.write_table(pa.table(table), "later.parquet")
    assert read_tables("later.parquet", "edges.csv", encoding=data.encoding).x[0] == data.x[0]


def test_names_are_left_out_and_only_common_categories_kept(caplog):
    places = [f"p{i % 1200 if i < 2400 else i % 100}" for i in range(3000)]
    rows = "".join(f"{i},text {i},{place},{'ab'[i % 2]}\n" for i, place in enumerate(places))
    data = read("id,note,place,kind\n" + rows, "0 1\n")
    assert data.encoding.features[0]["categories"] == sorted(f"p{i}" for i in range(100))
    assert data.x.shape == (3000, 100) and [record.args for record in caplog.records] == [("'note'",)]


@pytest.mark.parametrize(
    ("nodes", "edges", "flags", "counts"),
    [
        ("air-routes/nodes.csv", "air-routes/edges.csv.gz", "longest:int --drop_unknown", "3,504 .* 50,637"),
        ("twitch/nodes.csv", "twitch/edges.csv", "mature", "7,126 .* 35,324"),
        (
            "usa-airports/labels-usa-airports.txt",
            "usa-airports/usa-airports.edgelist",
            "label",
            "1,190 .* 13,599",
        ),
    ],
)
def test_public_graphs_as_they_lie(nodes, edges, flags, counts, data_root, capsys):
    folder, (target, *others) = Path(data_root, "tables"), flags.split()
    if not (folder / nodes).exists():
        pytest.skip(f"{folder / nodes} is missing")
    tables = ["--nodes", str(folder / nodes), "--edges", str(folder / edges), *others]
    main(["train", *tables, "--target", target, "--runs", "1", "--num_epochs", "3", "--save", "model.pt"])
    capsys.readouterr()
    main(["predict", "model.pt", *tables])
    out, err = capsys.readouterr()
    assert re.search(counts, err) and f"{len(out.splitlines()) - 1:,}" == counts.split()[0]


def test_columns_can_be_left_out_or_taken_as_categories():
    assert read(ignore=["CITY", "income"], categories="age").x.tolist() == [[0, 1], [1, 0], [0, 0]]


def test_ranges_are_categories():
    assert read(NODES.replace("41", "40+").replace("29", "18-29")).encoding.features[0]["categories"] == [
        "18-29",
        "40+",
    ]


def test_numbered_classes_are_one_in_any_spelling_and_keep_their_task():
    data = read("id,f,kind\n007,1,1\n7,2,1.0\nx,3,-1\n", "source,target\n7,x", task="classification")
    assert (data.y.tolist(), data.encoding.outputs, data.num_edges) == ([1, 1, 0], ["-1", "1"], 1)
    with pytest.raises(ValueError, match="pass task='regression' to read_tables"):
        train(data, task="regression")


def test_a_comma_separated_file_has_decimal_points():
    data = read(edges='source,target,weight,hours\n7,x,1.250,"1,2"\n')
    assert data.edge_weight.tolist() == [1.25]


def test_a_benchmarks_result_lends_its_method_but_not_its_task(people, command):
    command("train --dataset demo --runs 1 --num_epochs 1 --json demo.json")
    assert trained(command, "pay", options="--preset demo.json")[0].startswith("regression")


def test_a_split_column_is_no_feature():
    nodes = "id,f,Split,kind\n007,1,train,a\n7,0,Valid,b\nx,1,test,a\ny,1,test,\nz,0,,b\n"
    data = read(nodes)
    assert data.x.shape == (5, 1)
    assert [data[f"{part}_mask"].nonzero().item() for part in ("train", "val", "test")] == [0, 1, 2]


@pytest.mark.parametrize(
    ("values", "task"),
    [
        ([0, 1, 2, np.nan], "classification"),
        (range(-1, 12), "classification"),
        ([[0, 1], [-1, -1]], "multilabel"),
        ([2019, 2024], "classification"),
        (range(47), "classification"),
        (range(18, 80), "regression"),
        ([0.5, 1.0], "regression"),
        ([[0, 1], [1, 1]], "multilabel"),
        ([[0, 2], [1, 1]], "regression"),
    ],
)
def test_the_task_follows_the_targets(values, task):
    assert task_of(torch.tensor(values, dtype=torch.float64)) == task


def test_metrics():
    outputs, y = torch.tensor([[1.0, -1], [2, 3], [-1, -2]]), torch.tensor([[1.0, 1], [0, 1], [0, 0]])
    assert Objective("multilabel").score(outputs, y, "f1") == pytest.approx(200 / 3)
    assert Objective("multilabel").score(outputs, y, "roc_auc") == 75
    regression = Objective.of("regression", torch.tensor([[8.0], [12.0]]))
    outputs, y = torch.tensor([[0.0], [1.0]]), torch.tensor([[7.0], [13.0]])
    scores = [regression.score(outputs, y, metric) for metric in ("mae", "rmse", "r2")]
    assert scores == pytest.approx([2, 5**0.5, 100 * (1 - 5 / 9)])


@pytest.fixture
def command(capsys):
    def run(line):
        main(line.split())
        return capsys.readouterr().out

    return run


@pytest.fixture
def people():
    """Targets of each kind that follow from the features. The last ten nodes have none."""
    random, words = np.random.default_rng(0), ["=1+1", 'a, "b"', "007"]
    rows = []
    for index in range(120):
        team, age = index % 3, round(random.normal(40, 10), 1)
        targets = {"role": words[team], "pay": 5e4 + 900 * age, "old": int(age > 40), "red": int(team == 0)}
        targets["tags"] = ";".join(["any", *["old"] * targets["old"]])
        rows.append({"id": f"@{index:03}", "age": age, "team": "rgb"[team]} | targets)
    with open("nodes.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows[:110] + [row | dict.fromkeys(targets, "") for row in rows[110:]])
    write("edges.csv", "source,target\n" + "".join(f"@{i:03},@{(i + 3) % 120:03}\n" for i in range(120)))
    return rows


def trained(command, *targets, options=""):
    others = " ".join({"role", "pay", "old", "red", "tags"} - set(targets))
    tables = "--nodes nodes.csv --edges edges.csv"
    report = command(f"train {tables} --target {' '.join(targets)} --ignore {others} {QUICK} {options}")
    return report, list(csv.DictReader(io.StringIO(command(f"predict model.pt {tables}"))))


def test_classes_come_back_in_the_users_words_and_as_no_formula(people, command):
    report, rows = trained(command, "role")
    assert report.startswith("classification on 120 nodes with 4 features") and "accuracy 100.00" in report
    assert list(rows[0]) == ["id", "role", "p(007)", "p(=1+1)", 'p(a, "b")']
    assert [(row["id"], row["role"]) for row in rows[-3:]] == [
        ("'@117", "'=1+1"),
        ("'@118", 'a, "b"'),
        ("'@119", "007"),
    ]
    assert sum(float(value) for value in list(rows[0].values())[2:]) == pytest.approx(1, abs=1e-5)


def test_regression_answers_in_the_targets_units(people, command):
    report, rows = trained(command, "pay", options="--json result.json")
    assert "test rmse" in report and 0 < json.loads(Path("result.json").read_bytes())["test_mean"] < 1500
    assert [float(row["pay"]) for row in rows[-10:]] == pytest.approx(
        [row["pay"] for row in people[-10:]], rel=0.04
    )


def test_labels_in_several_columns_or_in_one(people, command):
    report, rows = trained(command, "old", "red")
    expected = ["|".join(name for name in ("old", "red") if row[name]) for row in people]
    assert "test f1" in report and np.mean([row["prediction"] for row in rows] == np.array(expected)) > 0.9
    report, rows = trained(command, "tags", options="--task multilabel")
    assert (
        np.mean([row["tags"] == own["tags"].replace(";", "|") for row, own in zip(rows, people, strict=True)])
        > 0.9
    )


def test_another_table_is_read_with_the_saved_encoding(people, command, caplog):
    _, before = trained(command, "role", options="--no-label_inputs")
    model, green = load_model("model.pt"), [row for row in people if row["team"] == "g"]
    # One whole component, with its columns in another order, and a stranger.
    write(
        "few.csv", "Team;AGE;id\n" + "".join(f"g;{row['age']};{row['id']}\n" for row in green) + "pink;;new\n"
    )
    write(
        "links.csv", "source,target\n" + "".join(f"@{i:03},@{(i + 3) % 120:03}\n" for i in range(1, 120, 3))
    )
    after = list(csv.DictReader(io.StringIO(command("predict model.pt --nodes few.csv --edges links.csv"))))
    assert [float(row["p(007)"]) for row in after[:-1]] == pytest.approx(
        [float(row["p(007)"]) for row in before[1::3]], abs=2e-6
    )
    assert "such as 'pink'" in caplog.text
    with pytest.raises(ValueError, match="encoding=model.encoding"):
        model.predict(read_tables("few.csv", "links.csv", "team"))
    with pytest.raises(ValueError, match="has no column 'team'"):
        read(encoding=model.encoding)


@pytest.mark.parametrize(
    ("first", "later", "task", "expected"),
    [
        ("a b a", "b new ", None, [1, -1, -1]),
        ("1 2 1", "2.0 7 1", None, [1, -1, 0]),
        ("True False True", "false TRUE ", None, [0, 1, -1]),
        ("1.250 2.5 0.5", "1.250  3", None, [[1.25], [np.nan], [3]]),
        ("a|b b a", "b a|new a", "multilabel", [[0, 1], [np.nan, np.nan], [1, 0]]),
    ],
)
def test_a_later_tables_labels_mean_what_they_did(first, later, task, expected):
    def table(cells):
        return "id;kind\n" + "".join(map("{};{}\n".format, ["007", "7", "x"], cells.split(" ")))

    encoding = read(table(first), task=task).encoding
    np.testing.assert_array_equal(read(table(later), encoding=encoding).y, expected)
    assert read("id\n007\n7\nx\n", encoding=encoding).y is None


def test_the_order_of_rows_changes_no_prediction(people, command):
    _, before = trained(command, "pay")
    header, *lines = Path("nodes.csv").read_text().splitlines()
    write("reversed.csv", "\n".join([header, *reversed(lines)]))
    after = csv.DictReader(io.StringIO(command("predict model.pt --nodes reversed.csv --edges edges.csv")))
    assert [float(row["pay"]) for row in after] == pytest.approx([float(row["pay"]) for row in before[::-1]])


def test_many_categories_stay_sparse(monkeypatch):
    nodes = "id,size,town,kind\n" + "".join(f"{i},{i % 7}.5,t{i % 40},{i % 2}\n" for i in range(120))
    dense = read(nodes, "source,target\n0,1\n1,2\n")
    monkeypatch.setattr("fmpgnn.experiments.data.tables.features.MAX_DENSE_ENTRIES", 100)
    sparse = read_tables("nodes.csv", "edges.csv", "kind")
    assert sparse.x.is_sparse and torch.equal(sparse.x.to_dense(), dense.x)
    options = {"model": "deep-fmp", "runs": 1, "num_epochs": 4, "progress": False}
    for name, data in {"dense.pt": dense, "sparse.pt": sparse}.items():
        train(data, save=name, **options)
    torch.testing.assert_close(load_model("sparse.pt").predict(sparse), load_model("dense.pt").predict(dense))


@pytest.fixture
def arrays():
    y = np.arange(60) % 3
    return {
        "x": np.eye(3)[y] + 0.1 * np.random.default_rng(0).random((60, 3)),
        "y": y,
        "edge_index": np.stack([y, y]),
    }


@pytest.mark.parametrize("model", MODELS)
def test_every_model_embeds_and_is_drawn(model, arrays, command):
    np.savez("graph.npz", **arrays)
    command(
        f"train --data graph.npz --model {model} --runs 1 --num_epochs 2 --hidden_channels 8 --save model.pt"
    )
    header, *rows = csv.reader(io.StringIO(command("predict model.pt --data graph.npz --embeddings")))
    assert header[:2] == ["id", "e0"] and len(header) in (9, 17) and rows[59][0] == "59"
    command("plot model.pt --data graph.npz --output picture.svg")
    with open("picture.svg", encoding="utf-8") as picture:
        assert "energy by layer" in picture.read()


def test_saved_graphs_give_one_result(arrays, command):
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    torch.save(Data(**tensors), "data.pt")
    torch.save(tensors, "dict.pt")
    np.savez("pyg.npz", **arrays)
    np.savez("other.npz", node_features=arrays["x"], node_labels=arrays["y"], edges=arrays["edge_index"].T)
    outputs = set()
    for name in ("data.pt", "dict.pt", "pyg.npz", "other.npz"):
        command(f"train --data {name} {QUICK}")
        outputs.add(command(f"predict model.pt --data {name}"))
    (output,) = outputs
    assert [line.split(",")[1] for line in output.splitlines()] == ["prediction", *map(str, arrays["y"])]


def test_a_saved_graph_runs_no_code():
    torch.save(Data(x=torch.ones(1, 1), extra=io.StringIO()), "graph.pt")
    with pytest.raises(ValueError, match="graph.pt is damaged, or is neither"):
        read_graph("graph.pt")


def test_drawn_splits_cover_the_labelled_nodes_evenly():
    y = torch.cat([torch.zeros(80), torch.ones(20), -torch.ones(7)]).long()
    task = make_task(Data(torch.ones(107, 1), torch.zeros(2, 0).long(), y=y), make_settings(), "cpu")
    for split in task.splits:
        assert [y[part].bincount().tolist() for part in split] == [[48, 12], [16, 4], [16, 4]]
        assert torch.cat(split).sort().values.tolist() == list(range(100))
    assert len({tuple(split[2].tolist()) for split in task.splits}) == 10


def test_regression_keeps_the_least_error_and_never_reads_test_targets(arrays):
    x = torch.from_numpy(arrays["x"])
    data = Data(x, torch.from_numpy(arrays["edge_index"]), y=x[:, 0] * 100)
    options = {"model": "mlp", "runs": 1, "num_epochs": 30, "progress": False}
    first, best = (
        tune(data, trials=count, start={"learning_rate": 1e-9}, search=["learning_rate"], **options)
        for count in (1, 4)
    )
    assert 0 < best["val_mean"] < first["val_mean"] and best["settings"]["task"] == "regression"
    other = data.clone()
    other.y[make_task(data, make_settings(task="regression"), "cpu").splits[0][2]] = 1e6
    assert train(data, **options)["val_mean"] == train(other, **options)["val_mean"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --nodes nodes.csv --target kind", "go together"),
        ("train --nodes nodes.csv --edges edges.csv", "--target"),
        ("train --nodes nodes.csv --edges edges.csv --target kind", "only 2 nodes have a target"),
        ("train --nodes nodes.csv --edges edges.csv --target role", "no column 'role'"),
        ("train --nodes nodes.csv --edges edges.csv --target kind --dataset demo", "give one graph"),
        ("train --nodes absent.csv --edges edges.csv --target kind", "absent.csv"),
        ("train --dataset demo --target kind", "--nodes, which was not given"),
        ("train --dataset demo --metric rmse", "does not fit task='classification'"),
        ("train --dataset demo --model gcn --norm batch_norm", "norm does not apply to model='gcn'"),
        ("train --data nodes.csv", "nodes.csv is damaged, or is neither"),
        ("tune --dataset demo --search colour", "'colour'.*'learning_rate'"),
    ],
)
def test_mistakes_end_in_one_line(line, message):
    read()
    with pytest.raises(SystemExit, match=message):
        main(line.split())


def test_a_missing_extra_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[tables\]"):
        read()


def column_table(cells, separator=";"):
    rows = [("id", "size", "kind"), *zip(("007", "7", "x"), cells, ("spy", "cook", "spy"), strict=True)]
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("first", "later", "meant"),
    [
        (["1,250", "2,500.5", "3"], ["1,250", "2", "3"], [1250, 2, 3]),
        (["1.250", "2.500,5", "3"], ["1.250", "2", "3"], [1250, 2, 3]),
        (["1.250", "2.5", "3"], ["1.250", "2", "3"], [1.25, 2, 3]),
        (["1,250", "2,5", "3"], ["1,250", "2", "3"], [1.25, 2, 3]),
        (["1.250", "2.5", "3"], ["1,250", "2,5", "3"], [1.25, 2.5, 3]),
        (["1.250", "2.500,5", "3"], ["1.250", "2.5", "3"], "'2.5' has another decimal mark than the ','"),
        (["1.5", "2", "3"], ["1,250", "2", "3"], "may be a fraction or thousands"),
        (["1", "2", "3"], ["1,250", "2", "3"], "may be a fraction or thousands"),
    ],
)
def test_a_later_cell_means_what_it_meant_in_training(first, later, meant):
    encoding = read(column_table(first)).encoding
    if isinstance(meant, str):
        with pytest.raises(ValueError, match=meant):
            read(column_table(later), encoding=encoding)
        return
    x, (column,) = read(column_table(later), encoding=encoding).x, encoding.features
    assert (x[:, 0] * column["scale"] + column["shift"]).tolist() == pytest.approx(meant, abs=1e-3)


def test_a_saved_model_reads_weights_as_training_did(caplog):
    nodes = "id,size,kind\n" + "".join(f"{n},{n},{'ab'[n % 2]}\n" for n in range(20))
    data = read(nodes, "source;target;weight\n0;1;1,250\n1;2;2,500.5\n")
    train(data, runs=1, num_epochs=1, progress=False, save="model.pt")
    encoding, later = load_model("model.pt").encoding, "source;target;weight\n0;1;1,250\n"
    assert read(nodes, later, encoding=encoding).edge_weight.tolist() == [1250]
    with pytest.raises(ValueError, match="no column 'weight'"):
        read(nodes, "source,target\n0,1\n", encoding=encoding)
    assert read(nodes, later, encoding=read(nodes, "source,target\n0,1\n").encoding).edge_weight is None
    assert "only source, target are read, not 'weight'" in caplog.text


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (torch.arange(60) % 30, "classification"),
        (torch.arange(60) % 31 - 1, "classification"),
        (torch.tensor([0, 1, 2, -100]).repeat(15), "classification"),
        (torch.arange(60) % 2 == 0, "classification"),
        (torch.arange(60) ** 2, "regression"),
        (torch.arange(60) % 7 - 3, "regression"),
    ],
)
def test_whole_numbers_in_arrays_are_classes_only_if_they_look_it(y, task, capsys):
    torch.save(Data(torch.randn(60, 2), torch.randint(60, (2, 99)), y=y), "graph.pt")
    main(["train", "--data", "graph.pt", "--runs", "1", "--num_epochs", "1"])
    assert capsys.readouterr().out.startswith(task)
