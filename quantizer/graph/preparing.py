"""Runs the passes that need no plan and no samples, and that give more layers weights to quantize."""

from collections.abc import Callable, Mapping, Sequence

from quantizer.core.graph import Change, GraphView, Preparing
from quantizer.core.model import Model, Prepared
from quantizer.core.plan import AFFINE, ARGUMENTS, COMPUTED_WEIGHTS, GELU, TRAINED_WEIGHTS, UNFUSING, VARIABLES, Applied
from quantizer.graph.affine import fold_affine
from quantizer.graph.computed_weights import store_computed_weights
from quantizer.graph.qat_weights import store_qat_codes

INT8_PAIRS = "int8 pairs"
_SHARED: dict[str, Callable[[GraphView, Preparing], Change]] = {
    COMPUTED_WEIGHTS: store_computed_weights,
    TRAINED_WEIGHTS: store_qat_codes,
    AFFINE: fold_affine,
}
#: The levels of nested subgraphs that weights are moved through.
_MOST_LEVELS = 8


def prepare_model(model: Model, preparing: Preparing) -> Prepared:
    """Return a float model with the same outputs and more that can be quantized, or the model itself if there is none.

    The layers that remain keep their names.
    """
    views, warnings, applied = {}, {}, list[Applied]()
    for member, view in model.views.items():
        views[member], passes, warnings[member] = _prepare_graph(view, preparing)
        applied += passes
    prepared = Prepared(model.with_views(views), (), attributed(warnings))
    for each in applied:
        prepared = prepared.then(prepared.model, each.name, each.layers, ())
    return prepared


def _prepare_graph(view: GraphView, preparing: Preparing) -> tuple[GraphView, list[Applied], list[str]]:
    applied, warnings = list[Applied](), list[str]()

    def run(name: str) -> bool:
        nonlocal view
        with view.reading():
            change = _SHARED[name](view, preparing) if name in _SHARED else view.run_own_pass(name, preparing)
        if change is None:
            return False
        edited, layers = change
        applied.extend([*map(Applied, view.implied_passes), Applied(name, tuple(layers))])
        warnings.extend(edited.warnings)
        view = edited.view
        return True

    run(VARIABLES)
    for _ in range(_MOST_LEVELS):
        run(COMPUTED_WEIGHTS)
        if not run(ARGUMENTS):
            break
    for name in (UNFUSING, GELU, TRAINED_WEIGHTS, INT8_PAIRS, AFFINE):
        run(name)
    return view, applied, warnings


def attributed(messages: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Join the messages of a bundle's members. Where there are several members, each message names its own."""
    return tuple(f"{name}: {text}" if len(messages) > 1 else text for name in messages for text in messages[name])
