"""The models that `serving.py` serves, and a `vllm serve` process on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

from kernel_files import OFFLINE

_COMMON = {"hidden_size": 2048, "num_attention_heads": 32, "dtype": "bfloat16", "eos_token_id": 256}
# Llama-3.2-1B, and four layers of Qwen3-30B-A3B.
MODELS = {
    "dense": _COMMON
    | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256}
    | {"num_hidden_layers": 16, "num_key_value_heads": 8, "intermediate_size": 8192},
    "moe": _COMMON
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936}
    | {"num_hidden_layers": 4, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
LONGEST, MOST_SEQUENCES = 4096, 128
FLAGS = f"""--host 127.0.0.1 --load-format dummy --attention-backend TRITON_ATTN
    --max-model-len {LONGEST} --max-num-seqs {MOST_SEQUENCES} --kv-cache-memory-bytes {2 << 30}
    --gpu-memory-utilization 0.1 --disable-uvicorn-access-log --served-model-name model
    --worker-cls serving_hooks.Worker --scheduler-cls serving_hooks.Scheduler""".split()
# Or Inductor picks its reductions by timing them, and two stock starts may round differently.
_REPEATABLE = {"inductor_compile_config": {"deterministic": True, "combo_kernels": False}}
FLAGS += ["--compilation-config", json.dumps(_REPEATABLE)]
VARIABLES = OFFLINE | {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # which spares every start a second round of imports
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]),
}
_NOBODY = 54321


def write_model(name, folder):
    """A configuration, and a tokenizer of single bytes whose other tokens are numbered words."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    config = MODELS[name] | {"max_position_embeddings": LONGEST}
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    words += [f"Ġw{number}" for number in range(len(words), config["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    (folder / "config.json").write_text(json.dumps(config))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def as_a_stranger(home):
    """Gives `home` to a user with no name. Returns the variables of a machine with no compiler."""
    (programs := home.with_name(f"{home.name}-bin")).mkdir(exist_ok=True)
    for program in filter(None, map(shutil.which, ("uname", "ldconfig", "nvidia-smi"))):
        shutil.copy(program, programs)
    os.chown(home, _NOBODY, _NOBODY)
    return {"PATH": programs, "CC": "/absent", "CXX": "/absent"}


class Server:
    """It has started once it has given a token. Each line of its log begins with the time."""

    running = set()  # noqa: RUF012

    def __init__(self, model, home, log, before=(), is_stranger=False, **variables):
        home.mkdir(parents=True, exist_ok=True)
        variables |= {"HOME": home, "TMPDIR": home} | (as_a_stranger(home) if is_stranger else {})
        user = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if is_stranger else {}
        port, self._log, self._start = free_port(), log, time.perf_counter()
        vllm = sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--port", port
        self.url = f"http://127.0.0.1:{port}"
        self._process = subprocess.Popen(
            [*map(str, (*before, *vllm)), *FLAGS],
            env=os.environ | VARIABLES | {name: str(x) for name, x in variables.items()},
            cwd=home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
            **user,
        )
        self.running.add(self)
        threading.Thread(target=self._copy_log, daemon=True).start()
        while not self._is_up():
            if self._process.poll() is not None:
                raise RuntimeError(f"the server ended; see {log}")
            time.sleep(0.05)
        self.complete({"prompt": [[300] * 9], "max_tokens": 1, "temperature": 0})
        self.start_seconds = round(time.perf_counter() - self._start, 2)

    def _copy_log(self):
        with open(self._log, "wb", buffering=0) as file:
            for line in self._process.stdout:
                file.write(b"%7.2f %b" % (time.perf_counter() - self._start, line))

    def _is_up(self):
        with suppress(OSError), urlopen(f"{self.url}/health", timeout=60):
            return True

    def complete(self, body):
        """The tokens of each choice."""
        together = {"together": len(body["prompt"]) * body.get("n", 1)}
        body = body | {"model": "model", "return_token_ids": True, "vllm_xargs": together}
        headers = {"Content-Type": "application/json"}
        request = Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        with urlopen(request, timeout=60) as reply:
            return [choice["token_ids"] for choice in json.load(reply)["choices"]]

    def kill(self):
        """As a container is stopped at worst, so that nothing may wait for a clean exit."""
        self.running.discard(self)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
