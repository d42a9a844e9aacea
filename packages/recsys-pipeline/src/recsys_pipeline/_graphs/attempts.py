"""Captures on all ranks together, and falls back to the dense part if more cannot be captured."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from recsys_pipeline._agreement import Agreement
from recsys_pipeline._graphs.capture import Scope, StepGraph
from recsys_pipeline._graphs.obstacles import Obstacle, obstacles_of
from recsys_pipeline._graphs.readiness import GRADIENTS

T = TypeVar("T")
Outcome = StepGraph | Sequence[Obstacle]  # A graph, or why there is none.

_logger = logging.getLogger("recsys_pipeline")


def on_every_rank(
    capture: Callable[[], T], ranks: Agreement, compiles: bool = False
) -> T | Sequence[Obstacle]:
    """Return `capture()` if it succeeds on every rank, and otherwise why not. Collective."""
    may_compile = not ranks.everyone(not compiles)
    try:
        result = capture()
    except Exception as error:  # If the model is at fault, the eager step raises it.
        obstacles = obstacles_of(error)
        _logger.debug("A capture failed", exc_info=True)
        ranks.wait_for_compilers(False, may_compile)
        return obstacles
    if ranks.wait_for_compilers(True, may_compile):
        return result
    return [Obstacle("another rank's capture failed", "See that rank's report")]


def capture_most(build: Callable[[Scope], Outcome], scope: Scope, ranks: Agreement) -> Outcome:
    """Capture `scope` with `build`, which runs `on_every_rank`, or else the dense part alone."""
    # A rank that fails halfway through the collectives could leave the others waiting in one.
    # So several ranks first capture the dense part, which has none.
    if ranks.size > 1 and scope != Scope():
        dense = build(Scope())
        if not isinstance(dense, StepGraph):
            return dense
        if len(set(ranks.gather(2 * dense.gradients.order + dense.is_compiled))) > 1:
            what = "the ranks use different parameters, or use them in another order"
            return _leaving_out(dense, scope, [Obstacle(what, "Use all of them on every rank")])
        del dense
    full = build(scope)
    if isinstance(full, StepGraph):
        return _leaving_out(full, Scope(), ())
    return full if scope == Scope() else capture_dense(build, scope, full)


def capture_dense(
    build: Callable[[Scope], Outcome], wanted: Scope, why: Sequence[Obstacle]
) -> Outcome:
    """Capture the dense part alone, and note `why` it lacks the parts of `wanted`. Collective."""
    dense = build(Scope())
    return _leaving_out(dense, wanted, why) if isinstance(dense, StepGraph) else dense


def _leaving_out(graph: StepGraph, wanted: Scope, why: Sequence[Obstacle]) -> Outcome:
    """Note that `graph` lacks the parts of `wanted`. Return it, or why it cannot be replayed."""
    if unfit := [result.obstacle for result in graph.outside.values() if result.obstacle]:
        return [*why, *unfit]
    reason = "; ".join(obstacle.summary for obstacle in why)
    graph.left_out.update(dict.fromkeys([*wanted.lookups, *[GRADIENTS] * wanted.gradients], reason))
    return graph
