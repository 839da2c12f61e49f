"""Decides which kernels compute a graph, and in what order they run with its fallback calls."""

from __future__ import annotations

from dataclasses import dataclass

from spotweld.fusion.grouping import RejectedFusion, group_tasks
from spotweld.fusion.packing import Batch, pack
from spotweld.fusion.tasks import Tasks, cut_into_tasks
from spotweld.graph.nodes import Graph, Node


@dataclass
class Plan:
    """The steps of a program, in order: nodes that the host runs, and a batch for each kernel."""

    graph: Graph
    tasks: Tasks
    steps: list[Node | Batch]
    refused: list[RejectedFusion]


def plan_fusion(graph: Graph) -> Plan:
    tasks = cut_into_tasks(graph)
    groups, refused = group_tasks(graph, tasks)
    return Plan(graph, tasks, pack(groups, tasks.destinations, refused), refused)
