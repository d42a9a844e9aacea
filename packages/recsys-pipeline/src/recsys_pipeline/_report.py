"""What a pipeline overlaps and captures, and why not the rest."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """Modules are named as in the unwrapped model; a second call adds " (call 2)"."""

    overlapped: dict[str, str]
    """Each overlapped call, and the part of the batch that it is given."""
    not_overlapped: dict[str, str]
    """Each other call of a sharded module or id transform, and the reason."""
    graph_replays: int
    """How many steps have run from a CUDA graph."""
    why_no_graph: str | None
    """Why the latest step did not run from a CUDA graph, or None if it did."""
    lookups_in_graph: bool
    """Whether the latest step's graph held the embedding lookups too."""
    outside_graph: dict[str, str] = field(default_factory=dict)
    """What the latest step's graph left out, and why: lookups, "dense gradients", "optimizer"."""
    graph_captures: int = 0
    """How many times a graph has been captured."""

    def __str__(self) -> str:
        lines = [f"{name}: overlapped, from {source}" for name, source in self.overlapped.items()]
        lines += [f"{name}: not overlapped: {why}" for name, why in self.not_overlapped.items()]
        graphs = "in use, lookups included" if self.lookups_in_graph else "in use"
        graphs = graphs if self.why_no_graph is None else f"not in use: {self.why_no_graph}"
        lines = [*(lines or ["The model has no sharded module"]), f"CUDA graphs: {graphs}"]
        lines += [f"{name}: outside the graph: {why}" for name, why in self.outside_graph.items()]
        return "\n".join(lines)
