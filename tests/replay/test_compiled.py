"""What is done about a fault compiles nothing, so healthy steps keep their graph."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_stability import NaNRollback, Stabilizer
from tests.helpers import actions, fit, sgd
from tests.memory.micro_batches.support import exhaust
from tests.salvage.support import Rows, Touchy, assert_close, without_the_bad

BAD = {9: "nan", 18: "gradient", 27: OSError("truncated")}


class Compiled(Touchy):
    """Notes the graphs that are compiled, and the steps in which one runs."""

    def __init__(self, cramped_at=None):
        super().__init__(sgd(), norm=False)
        self.cramped_at, graphs, self.runs = cramped_at, [], (runs := [])

        def backend(graph, inputs):
            graphs.append(graph)
            return lambda *args: runs.append(self.global_step) or graph(*args)

        torch.compiler.reset()
        self.net.forward, self.graphs = torch.compile(lambda x: self.layers(x), backend=backend), graphs

    def layers(self, x):
        for layer in self.net:
            x = layer(x)
        return x

    def loss(self, prediction, target):
        if self.global_step == self.cramped_at and len(target) > 4:
            exhaust()
        return super().loss(prediction, target)


@pytest.mark.parametrize("validates", [False, True])
def test_salvaged_short_and_split_batches(validates):
    rows, incidents, module = Rows(56, BAD), [], Compiled(cramped_at=4)
    callback = Stabilizer(clipping=False, rollback=NaNRollback(salvage="always"), on_incident=incidents.append)
    fit(module, DataLoader(rows, 8), callback, val=DataLoader(Rows(32, BAD), 8) if validates else None)
    assert actions(incidents) == ["salvage"] * 3 + ["split"] + ["salvage"] * validates
    assert len(module.graphs) == 1 + validates and 0 in module.runs
    plain = fit(Touchy(sgd(), norm=False), without_the_bad(rows)).lightning_module
    assert_close(list(module.parameters()), list(plain.parameters()))


class Branching(Compiled):
    def __init__(self, cramped_at=None):
        super().__init__(cramped_at)
        first, _, _, last = self.net
        self.net.forward = lambda x: last(torch.cond(x.sum() < 1e9, lambda x: first(x), lambda x: -first(x), (x,)))


def test_weights_inside_torch_cond_get_their_gradients():
    rows, incidents, module = Rows(40, {9: "loss", 19: OSError("truncated")}), [], Branching(cramped_at=3)
    callback = Stabilizer(clipping=False, rollback=NaNRollback(salvage="always"), on_incident=incidents.append)
    fit(module, DataLoader(rows, 8), callback)
    assert actions(incidents) == ["salvage", "salvage", "split"]
    assert_close(list(module.parameters()), list(fit(Branching(), without_the_bad(rows)).lightning_module.parameters()))


def test_an_optimizer_compiles_its_step_even_after_a_short_batch():
    graphs, module = [], Touchy(sgd())
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, inputs: graphs.append(graph) or graph)
    module.on_before_optimizer_step = lambda optimizer: double(torch.ones(2))
    fit(module, DataLoader(Rows(8, {1: OSError("truncated")}), 8), NaNRollback())
    assert len(graphs) == 1
