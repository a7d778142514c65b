def aot_compile_hash_factors(config):
    return ["of the variables", str(config)]
