"""Fill the tables of docs/own-graphs.md from the stored runs."""

from pathlib import Path

from benchmarks.pages import filled, grouped, markdown, read

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[3] / "docs" / "own-graphs.md"


def _error(row):
    return float(row["test"]) if row["metric"] == "rmse" else 100 - float(row["test"])


def _model(row):
    return f"`{row['chosen'].split()[1]}`"


def _against_boosting(graph, default, boosting):
    is_rmse = default["metric"] == "rmse"
    errors = [_error(default), _error(boosting)]
    shown = [f"{error:,.0f}" if error >= 100 else f"{error:.1f}" for error in errors]
    change = f"{errors[0] / errors[1] - 1:+.0%}".replace("-", "−").replace("%", " %")
    return [graph, "RMSE" if is_rmse else "% wrong", *shown, change, _model(default)]


def _against_our_models(graph, default, others):
    best = max(others, key=lambda row: float(row["test"]))
    rival = f"{float(best['test']):.1f}, `{best['method']}`"
    return [graph, f"{float(default['test']):.1f}", _model(default), rival]


def tables():
    boosted, benchmarks = [], []
    for graph, rows in grouped(read(RESULTS / "suite.csv"), lambda row: row["graph"]).items():
        others = {row["method"]: row for row in rows}
        default = others.pop("default")
        if "boosting" in others:
            boosted.append(_against_boosting(graph, default, others["boosting"]))
        else:
            benchmarks.append(_against_our_models(graph, default, others.values()))
    saved = read(RESULTS / "saved.csv")
    return {
        "saved": markdown(["", *list(saved[0])[1:]], [row.values() for row in saved]),
        "boosting": markdown(["", "Test error", "Default", "Boosting", "Change", "It chose"], boosted),
        "as_tables": markdown(["", "As tables", "It chose", "Our best untuned model"], benchmarks),
    }


def render():
    return filled(PAGE, tables())


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
