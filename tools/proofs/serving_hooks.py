"""What `serving.py` plugs into every vLLM that it starts, stock or not, so that tokens compare."""

import torch
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.worker import gpu_worker


class Worker(gpu_worker.Worker):
    def load_model(self, **options):
        """vLLM's dummy weights are too small for a wrong kernel to change a token."""
        super().load_model(**options)
        seeded = torch.Generator("cuda").manual_seed(0)
        for weight in self.get_model().parameters():
            weight.data.normal_(float(weight.ndim == 1), 0.02, generator=seeded)


class Scheduler(AsyncScheduler):
    """Admits a request's prompts at once. As they trickle in, batches would differ by chance."""

    held = ()

    def add_request(self, request):
        self.held += (request,)
        if len(self.held) >= (request.sampling_params.extra_args or {}).get("together", 1):
            for one in sorted(self.held, key=lambda one: one.prompt_token_ids):
                super().add_request(one)
            self.held = ()
