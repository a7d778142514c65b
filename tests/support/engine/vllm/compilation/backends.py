class CompilerManager:
    def initialize_cache(self, cache_dir):
        self.cache = {0: {"graph_handle": ("stale", "/absent")}}
