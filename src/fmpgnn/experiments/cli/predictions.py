"""Predictions as CSV that a spreadsheet shows and does not run."""

import re
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from fmpgnn.experiments.data.encoding import Encoding

# Rows are formatted this many at a time.
_CHUNK = 4096
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d*)?$)[-+=@\t\r]")
# Some spreadsheets split at semicolons or tabs too.
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')


def _cell(text: str) -> str:
    text = "'" + text if _FORMULA.match(text) else text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _lines(header: Iterable[str], texts: list[Sequence[str]], numbers: Tensor, style: str) -> Iterator[str]:
    """Columns of text, then columns of numbers."""
    yield ",".join(map(_cell, header)) + "\n"
    template = f",%{style}" * numbers.size(1) + "\n"
    rows = (row for chunk in numbers.split(_CHUNK) for row in chunk.tolist())
    for *cells, row in zip(*texts, rows, strict=True):
        yield ",".join(map(_cell, cells)) + template % tuple(row)


def benchmark_lines(ids: Sequence[str], probabilities: Tensor) -> Iterator[str]:
    """Each node's class, and that class's probability."""
    confidence, classes = probabilities.max(1, keepdim=True)
    texts = [ids, list(map(str, classes.flatten().tolist()))]
    return _lines(["node", "class", "probability"], texts, confidence, ".4f")


def embedding_lines(ids: Sequence[str], embeddings: Tensor) -> Iterator[str]:
    return _lines(["id", *(f"e{index}" for index in range(embeddings.size(1)))], [ids], embeddings, ".7g")


def prediction_lines(
    ids: Sequence[str], predictions: Tensor, task: str, encoding: Encoding | None
) -> Iterator[str]:
    names = [str(index) for index in range(predictions.size(1))] if encoding is None else encoding.outputs
    if task == "regression":
        header = names if encoding else ["y"] if len(names) == 1 else [f"y{name}" for name in names]
        return _lines(["id", *header], [ids], predictions, ".10g")
    if task == "classification":
        words = [names[index] for index in predictions.argmax(1).tolist()]
    else:
        words = [
            "|".join(name for name, holds in zip(names, row, strict=True) if holds)
            for row in (predictions > 0.5).tolist()
        ]
    title = encoding.targets[0] if encoding and len(encoding.targets) == 1 else "prediction"
    return _lines(["id", title, *(f"p({name})" for name in names)], [ids, words], predictions, ".6f")
