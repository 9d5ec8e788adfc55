"""Stands in for stream capture: work becomes nodes, and a replay keeps only their edges."""

from tests.simulated.device import Queue


class Node:
    def __init__(self, after, stream, action, options):
        self.after, self.stream, self.action, self.options = after, stream, action, options


class Capture:
    def __init__(self, origin):
        self.nodes, self._before = [], {}
        self.join(origin)

    def join(self, stream):
        if stream not in self._before:
            self._before[stream], stream.tail, stream.capture = stream.tail, [], self

    def add(self, stream, action, options):
        self.nodes.append(Node(stream.tail, stream, action, options))
        stream.tail = self.nodes[-1:]

    def end(self, origin):
        """Whether every stream's work was joined to the origin, as CUDA demands."""
        joined = set(origin.tail)
        for node in reversed(self.nodes):
            joined.update(node.after if node in joined else ())
        for stream, tail in self._before.items():
            stream.tail, stream.capture = tail, None
        return len(joined) == len(self.nodes)

    def replay(self, gpu, stream):
        with gpu.lock:
            start, ops = gpu.frontier(stream), {}
            branches = {s: Queue(next(gpu.ids), s.device, False) for s in self._before}
            for node in self.nodes:
                branch = branches[node.stream]
                branch.tail = [*start, *(ops[earlier] for earlier in node.after)]
                gpu.queue(branch, node.action, **node.options)
                (ops[node],) = branch.tail
            stream.tail = [*start, *ops.values()]
