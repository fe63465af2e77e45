"""Trains by replaying a whole step that was captured before the loop.

A graph writes to the addresses that it was captured with, and torch does not see it do so. Other
devices have no graphs, so there the replay is a function that does the same.
"""

import torch
from models import Samples, build
from trial import DEVICE, EPOCHS, SIZE, STEPS, die_if_due, report, weights_of

import onward

run = onward.start()
model = run.prepare(build(SIZE.conv))
optimizer = torch.optim.Adam(model.parameters(), 1e-4, capturable=DEVICE == "cuda")
train = run.loader(Samples(SIZE.conv, STEPS * SIZE.conv.batch), SIZE.conv.batch, shuffle=True)
run.track(model=model, optimizer=optimizer)
examples = [Samples(SIZE.conv, 0)[index] for index in range(SIZE.conv.batch)]
inputs = [part.to(run.device) for part in torch.utils.data.default_collate(examples)]


def step():
    optimizer.zero_grad()
    model(inputs).backward()
    optimizer.step()


def capture():
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def imitate():
    step()
    weights = list(model.parameters())
    aliases = [(w.data, w.grad.data, optimizer.state[w]["exp_avg"].data) for w in weights]

    def replay():
        gradients = torch.autograd.grad(model(inputs), weights)
        for (weight, gradient, mean), new in zip(aliases, gradients, strict=True):
            weight.sub_(mean.lerp_(gradient.copy_(new), 0.1), alpha=0.01)

    return replay


def addresses():
    states = [value for state in optimizer.state.values() for value in state.values()]
    return [tensor.data_ptr() for tensor in (*model.state_dict().values(), *states)]


replay = capture() if DEVICE == "cuda" else imitate()
captured = tuple(addresses())
for _ in run.epochs(EPOCHS):
    for batch in train:
        for static, part in zip(inputs, batch, strict=True):
            static.copy_(part)
        replay()
        die_if_due(run.step)

assert tuple(addresses()) == captured, "the restore has moved a tensor that the graph writes to"
report(weights_of(model))
