"""The three kinds of target, and how to tell them apart."""

from torch import Tensor

# Each task's metrics, its default first.
METRICS = {
    "classification": ("accuracy", "roc_auc"),
    "multilabel": ("f1", "roc_auc"),
    "regression": ("rmse", "mae", "r2"),
}
# Whole numbers are taken for classes if there are this few, or if they count up from 0 or 1.
FEW_CLASSES, _MOST_NUMBERED_CLASSES = 10, 200


def task_of(y: Tensor) -> str:
    """What the targets ``[N]`` or ``[N, targets]``, with NaN where unknown, look like."""
    # −1 marks an unknown class, or in every column unknown labels.
    rows = y.reshape(len(y), -1).double()
    known = rows[(rows != -1).any(1)]
    values = known[~known.isnan()].unique()
    if rows.size(1) > 1:
        return "multilabel" if ((values == 0) | (values == 1)).all() else "regression"
    if not y.is_floating_point() and int((rows.unique() < 0).sum()) == 1:
        values = values[values >= 0]  # Among integers, any one negative number may be that mark, as −100 is.
    if len(values) == 0:
        return "classification"
    are_numbered = values[0] <= 1 and (values.diff() == 1).all() and len(values) <= _MOST_NUMBERED_CLASSES
    are_whole = values[0] >= 0 and (values == values.round()).all()
    return "classification" if are_whole and (are_numbered or len(values) <= FEW_CLASSES) else "regression"
