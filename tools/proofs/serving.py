"""Records, warms and serves `vllm serve` with a dense and an MoE model, beside a stock vLLM.

Each model is recorded under `jitkern traffic`, warmed with the GPU hidden, and sent seeded random
requests. Meanwhile a stock vLLM starts twice, to fill its own cache folders, and answers the greedy
requests. Then the starts, decoding and the MoE kernel's substitutes are timed, one at a time.

The server under `jitkern serve` is another user, with an empty home, a read-only layer and no C
compiler, so run this as root, from files that all users can read. It needs vLLM, 16 cores and 60 GB
on the GPU, but no network. Set PYTHONPYCACHEPREFIX if the packages have no bytecode.

results.json is written as each figure comes, so a run that is cut short keeps what it has.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

from serving_servers import (
    LONGEST,
    MODELS,
    MOST_SEQUENCES,
    VARIABLES,
    Server,
    free_port,
    write_model,
)

JITKERN = sys.executable, "-m", "jitkern"
MOE_KERNEL = sys.executable, Path(__file__).with_name("serving_moe.py")
BEGAN = time.perf_counter()


def random_requests(count):
    """Drawn apart from what `jitkern traffic` sends. A third are greedy."""
    draw = random.Random(0)

    def size(largest):
        return round(largest ** draw.random())

    def tokens(length):
        return draw.choices(range(300, 100_000), k=length)

    options = {
        "top_p": lambda: draw.uniform(0.3, 1),
        "top_k": lambda: size(1000),
        "min_p": lambda: draw.uniform(0, 0.2),
        "seed": lambda: draw.randrange(1 << 30),
        "n": lambda: draw.randint(2, 8),
        "logprobs": lambda: draw.randint(0, 20),
        "prompt_logprobs": lambda: draw.randint(0, 5),
        "presence_penalty": lambda: draw.uniform(-1, 1),
        "frequency_penalty": lambda: draw.uniform(-1, 1),
        "repetition_penalty": lambda: draw.uniform(1, 1.5),
        "logit_bias": lambda: dict.fromkeys(map(str, tokens(size(100))), 2),
        "allowed_token_ids": lambda: tokens(size(500)),
        "min_tokens": lambda: 1,
        "bad_words": lambda: ["ab", "c"],
    }
    for number in range(count):
        body = {name: make() for name, make in options.items() if draw.random() < 0.2}
        body |= {"temperature": draw.uniform(0.3, 1.5), "max_tokens": draw.randint(1, 8)}
        if number % 3 == 0:
            body |= {"temperature": 0, "n": 1}
        batch = size(MOST_SEQUENCES // body.get("n", 1))
        longest = (256 if "prompt_logprobs" in body else LONGEST - 8) // batch
        yield body | {"prompt": [tokens(size(max(longest, 2))) for _ in range(batch)]}


class Proof:
    def __init__(self, folder, arch, requests):
        self.folder, self.arch, self.layer = folder, arch, folder / "layer"
        self.logs, self.results, self.tokens = folder / "logs", {}, {}
        self.requests = list(random_requests(requests))
        self.greedy = [n for n, body in enumerate(self.requests) if not body["temperature"]]
        (folder / "homes").mkdir(parents=True, exist_ok=True)
        self.logs.mkdir(parents=True, exist_ok=True)

    def note(self, name, value):
        self.results[name] = value
        (self.folder / "results.json").write_text(json.dumps(dict(self.results), indent=1))
        print(f"{time.perf_counter() - BEGAN:4.0f} s  {name}: {value}\n", end="", flush=True)

    def stop(self, *signalled):
        for server in list(Server.running):
            server.kill()
        os._exit(int(bool(signalled) or any(name.startswith("FAILED") for name in self.results)))

    def attempt(self, job, *args):
        """A job that fails is noted, so that the others can go on."""
        try:
            return job(*args)
        except Exception:
            self.note(f"FAILED {job.__name__} {args[:1]}", traceback.format_exc()[-600:])

    def side_by_side(self, *jobs):
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(lambda job: self.attempt(*job), jobs))

    def command(self, label, *words, **variables):
        with open(self.logs / f"{label}.log", "w") as log:
            environment = os.environ | VARIABLES | {n: str(x) for n, x in variables.items()}
            return subprocess.Popen(
                list(map(str, words)), env=environment, text=True,
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
            )  # fmt: skip

    def finish(self, label, process):
        output = process.communicate("\n")[0].strip().rpartition("\n")[2]
        assert not process.returncode, f"see {label}.log: {output}"
        self.note(label, output)

    def run(self, label, *words, **variables):
        self.finish(label, self.command(label, *words, **variables))

    def server(self, name, home, label, *more, **variables):
        model, log = self.folder / "models" / name, self.logs / f"{label}.log"
        server = Server(model, self.folder / "homes" / home, log, *more, **variables)
        self.note(f"{label}, seconds to the first token", server.start_seconds)
        return server

    def record(self, name, manifest):
        variables = {"JITKERN_ADOPT": "all", "JITKERN_RECORD": manifest}
        variables["JITKERN_CACHE_DIR"] = self.folder / "recorder" / name
        if name not in MODELS:
            return self.run(f"{name}-record", *MOE_KERNEL, "record", **variables)
        server = self.server(name, f"{name}-recorder", f"{name}-record", **variables)
        self.run(f"{name}-traffic", *JITKERN, "traffic", server.url, "--max-batch", MOST_SEQUENCES)
        server.kill()

    def prepare(self, name):
        manifest, layer = self.folder / f"{name}.json", self.layer / name
        self.record(name, manifest)
        flags = "--arch", self.arch, "--manifest", manifest, "--cache-dir", layer
        self.run(f"{name}-warm", *JITKERN, "warm", *flags, CUDA_VISIBLE_DEVICES="")
        subprocess.run(["chmod", "-R", "a+rX,a-w", layer], check=True)

    def stock(self, name, start):
        return self.server(name, f"{name}-stock", f"{name}-stock-{start}")

    def ask_stock(self, name):
        self.stock(name, 1).kill()
        server = self.stock(name, 2)
        self.tokens[name, "stock"] = {n: server.complete(self.requests[n]) for n in self.greedy}
        server.kill()

    def ours(self, name, company):
        address, home = f"127.0.0.1:{free_port()}", tempfile.mkdtemp(dir=self.folder / "homes")
        flags = "--manifest", self.folder / f"{name}.json", "--metrics", address, "--overlap"
        variables = {"JITKERN_ADOPT": "all", "JITKERN_CACHE_LAYERS": self.layer / name}
        server = self.server(
            name, home, f"{name}-ours-{company}", (*JITKERN, "serve", *flags), True, **variables
        )

        def counts():
            lines = urlopen(f"http://{address}/metrics").read().decode().splitlines()
            pairs = (line.split() for line in lines if not line.startswith("#"))
            return {n.removeprefix("jitkern_").removesuffix("_total"): float(x) for n, x in pairs}

        server.counts = counts
        self.note(f"{name}, counts after the start", {n: x for n, x in counts().items() if x})
        return server

    def send(self, name):
        self.prepare(name)
        server, tokens = self.ours(name, "crowded"), self.tokens.setdefault((name, "ours"), {})
        failed, stalls, before = {}, {}, server.counts()["compiles"]
        for number, body in enumerate(self.requests):
            start = time.perf_counter()
            try:
                tokens[number] = server.complete(body)
            except OSError as error:
                failed[number] = str(error)
            if before < (before := server.counts()["compiles"]):
                stalls[number] = round(time.perf_counter() - start, 2)
            if (sent := number + 1) % 100 == 0 or sent == len(self.requests):  # it may be cut short
                found = {"sent": sent, "failed": failed, "seconds with a compile": stalls}
                self.note(f"{name}, requests", found)
        self.note(f"{name}, counts at the end", {n: x for n, x in server.counts().items() if x})
        server.kill()
        assert not failed and len(stalls) <= len(self.requests) / 100

    def compare(self, name):
        ours, stocks = self.tokens[name, "ours"], self.tokens[name, "stock"]
        (self.folder / f"{name}-tokens.json").write_text(json.dumps([ours, stocks]))
        unlike = [number for number in self.greedy if ours[number] != stocks[number]]
        distinct = {token for answer in stocks.values() for choice in answer for token in choice}
        found = {"sent": len(stocks), "distinct tokens": len(distinct), "unlike stock's": unlike}
        self.note(f"{name}, greedy requests", found)
        assert not unlike

    def time_both(self, name, batch=8, length=128):
        ours, stock = self.ours(name, "alone"), self.stock(name, 3)
        body = {"prompt": [[300 + n] * 9 for n in range(batch)], "temperature": 0}

        def rate(server):
            start = time.perf_counter()
            server.complete(body | {"max_tokens": length, "ignore_eos": True})
            return batch * length / (time.perf_counter() - start)

        turns = zip(*((rate(ours), rate(stock)) for _ in range(3)), strict=True)
        self.note(
            f"{name}, tokens a second, ours and stock's",
            [round(statistics.median(x)) for x in turns],
        )
        ours.kill(), stock.kill()

    def start_timer(self):
        """The kernel's timer gets ready now, and times when the GPU is idle."""
        self.prepare("kernel")
        variables = {"JITKERN_ADOPT": "all", "JITKERN_SERVE": 1}
        variables["JITKERN_CACHE_LAYERS"] = self.layer / "kernel"
        variables["JITKERN_CACHE_DIR"] = tempfile.mkdtemp(dir=self.folder / "homes")
        self.timer = self.command("kernel-time", *MOE_KERNEL, "time", **variables)

    def time_kernel(self):
        self.finish("kernel-time", self.timer)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--requests", type=int, default=500, help="For each model.")
    options = parser.parse_args()
    proof = Proof(options.folder.absolute(), options.arch, options.requests)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, proof.stop)
    for name in MODELS:
        write_model(name, proof.folder / "models" / name)
    jobs = ((job, name) for job in (proof.send, proof.ask_stock) for name in MODELS)
    proof.side_by_side(*jobs, (proof.start_timer,))
    for name in MODELS:
        proof.attempt(proof.compare, name)
    for name in MODELS:
        proof.attempt(proof.time_both, name)
    proof.attempt(proof.time_kernel)
    proof.stop()


if __name__ == "__main__":
    main()
