"""Run as a process of its own: `first_calls MODE DEVICE OP...` makes each op's first call ever in that mode."""

import sys

import torch

from .harness import Call


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call.run()
    assert call.maker.unchanged_except(), "the kernel ran during capture"
    graph.replay()


def compiled(call, backend):
    def run(arguments):
        call.function(**arguments)

    torch._dynamo.reset()
    torch.compile(run, fullgraph=True, backend=backend)(call.arguments)


def main(mode, device, *names):
    for name in names:
        for seed, layout in ((0, "dense"), (2, "permuted")):
            call = Call(name, seed, device, layout)
            call.check(lambda call=call: captured(call) if mode == "capture" else compiled(call, mode))
        print(name, "ok")


if __name__ == "__main__":
    main(*sys.argv[1:])
