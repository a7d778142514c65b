import os


def compile_factors():
    return {"VLLM_CONFIG_ROOT": os.environ["HOME"], "VLLM_API_KEY": os.getenv("VLLM_API_KEY")}
