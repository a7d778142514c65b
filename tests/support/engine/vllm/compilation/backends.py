from pathlib import Path
from types import SimpleNamespace

LAYERS = range(3)


class CompilerManager:
    compiler = SimpleNamespace(name="inductor")

    def __init__(self):
        self.cache, self.loaded_artifacts = {}, {}

    def initialize_cache(self, cache_dir):
        self.cache = {("any", 0, "inductor"): {"graph_handle": ("stale", "/absent")}}

    def compile(self, graph, inputs, options, config, compile_range, graph_index):
        """Only the first of the layers, which are all alike, goes into the index."""
        piece = compile_range, graph_index, "inductor"
        if about := self.cache.get(piece):
            self.loaded_artifacts["key"] = int(Path(about["graph_handle"][1]).read_text())
        elif graph is None:
            raise AssertionError("a saved trace has a layer compiled again")
        elif not self.loaded_artifacts:
            (file := Path("piece").absolute()).write_text(str(graph))
            self.cache[piece] = {"graph_handle": (file.name, str(file)), "cache_key": "key"}
            self.loaded_artifacts["key"] = graph
        return self.loaded_artifacts["key"]

    def compile_all(self, graph):
        self.initialize_cache("folder")
        return [self.compile(graph, (), {}, None, "any", graph_index=n) for n in LAYERS][-1]
