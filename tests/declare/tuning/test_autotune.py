import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import jitkern
from jitkern._cuda import driver as _driver
from jitkern._declare.tuning import autotuner, trial
from jitkern._declare.tuning.agreement import agrees
from jitkern._declare.tuning.candidates import candidates_of
from jitkern._model.entry import decode
from tests.support import stand_ins, tuning
from tests.support.project import entries
from tests.support.tuning import FLAWS, arrays, autotuned, block, declare


@pytest.fixture(autouse=True)
def driver(driver_library, tmp_path, monkeypatch, _session_cache):
    """The stand-in driver beside the real torch. Binaries come from the shared cache."""
    monkeypatch.setattr(_driver, "LIBRARY", shutil.copy(driver_library, tmp_path))
    tuning.on_the_cpu(monkeypatch.setattr)
    return stand_ins.Driver(_driver.LIBRARY)


@pytest.fixture
def prepared(shared_entry, jitkern_cache):
    def prepare(kernel):
        store = jitkern._storage.store.Store(jitkern_cache.path)
        for candidate in candidates_of(kernel.variant(), 90):
            if candidate.constants["FLAW"] != "broken":
                store.publish(shared_entry(candidate, 90))
        return kernel

    return prepare


@pytest.fixture
def kernel(prepared):
    return prepared(declare())


def tuned(call, *args, **named):
    jitkern.configure(tune=True)
    try:
        return call(*args, **named)
    finally:
        jitkern.configure(tune=None)


def outcomes(cache):
    return [decode(p.read_bytes()).metadata for p in entries(cache.path) if "choice" in p.name]


def test_a_request_takes_the_default_until_it_is_asked_to_tune(kernel, jitkern_cache):
    triple, (x, out) = autotuned(kernel), arrays(100)
    assert triple(kernel.variant(), x, out) is kernel.variant()
    assert torch.equal(out, 3 * x) and not outcomes(jitkern_cache)
    assert block(tuned(triple, kernel.variant(), x, out=out)) == 64
    assert block(tuned(triple, kernel.variant(), *arrays(300))) == 128

    jitkern_cache.clear_memory()
    jitkern.configure(strict=True)
    chosen = [block(triple(kernel.variant(), *arrays(n))) for n in (70, 127, 500, 20)]
    assert chosen == [64, 64, 128, 32]
    with pytest.raises(jitkern.CacheMiss, match=r"forbids autotuning.*jitkern tune"):
        tuned(triple, kernel.variant(), *arrays(20))


def test_each_model_of_gpu_has_its_own_choice(kernel, driver, jitkern_cache, monkeypatch):
    triple = autotuned(kernel)
    assert block(tuned(triple, kernel.variant(), *arrays(100))) == 64
    with monkeypatch.context() as patch:  # the stand-in's two devices are different models
        patch.setattr(autotuner, "describe_array", lambda x: SimpleNamespace(ordinal=1))
        assert block(triple(kernel.variant(), *arrays(100))) == 32
    assert block(triple(kernel.variant(), *arrays(100))) == 64
    jitkern_cache.clear_memory()
    driver["model"] = 7
    assert block(triple(kernel.variant(), *arrays(100))) == 32


@pytest.mark.parametrize("results", ["in a fresh argument", "already there", "returned"])
def test_a_flawed_candidate_never_wins(prepared, jitkern_cache, results):
    flawed = [{"FLAW": flaw} for flaw in FLAWS if (flaw, results) != ("long", "returned")]
    kernel = prepared(declare(candidates=[*flawed, {"BLOCK": 64}]))
    (x, out), chosen = arrays(100), []

    @kernel.autotune(key=lambda x, out: 0)
    def triple(variant, x, out):
        chosen.append(tuning.launch(variant, x, out := torch.empty(100) if out is None else out))
        return out

    if results == "already there":
        out.copy_(3 * x)
    original = x.clone()
    out = tuned(triple, kernel.variant(), x, None if results == "returned" else out)
    assert torch.equal(x, original) and torch.equal(out, 3 * x)
    assert chosen[-1].config == {"BLOCK": 64}
    [outcome] = outcomes(jitkern_cache)
    reasons = {config["FLAW"]: reason for config, reason in outcome["rejected"]}
    assert list(reasons) == [config["FLAW"] for config in flawed]
    assert "cannot compile" in reasons["broken"] and "float32[100] disagrees" in reasons["wrong"]
    assert reasons["scribbling"] == "it writes where the default does not"


def test_a_candidate_that_does_not_fit_or_raises_never_wins(kernel, jitkern_cache):
    @kernel.autotune(key=lambda x, out: 0)
    def triple(variant, x, out):
        if block(variant) == 64:
            raise jitkern.DriverError("it needs 300000 bytes of shared memory")
        return tuning.launch(variant, x, out)

    assert tuned(triple, kernel.variant(), *arrays(100)) is kernel.variant(), "128 gains nothing"
    [[config, reason]] = outcomes(jitkern_cache)[0]["rejected"]
    assert (config, "300000 bytes" in reason) == ({"BLOCK": 64}, True)


def test_an_update_in_place_happens_once_and_overlapping_views_still_overlap(kernel):
    buffer = torch.randn(200)
    expected = torch.cat([buffer[:50], 3 * buffer[50:150] + 1, buffer[150:]])

    @kernel.autotune(key=lambda *_: ())
    def triple(variant, pair, more):
        assert pair[0].data_ptr() == more["whole"].data_ptr() + 200
        tuning.launch(variant, *pair)
        more["whole"][50:150] += more["one"]
        return variant

    more = {"whole": buffer, "one": torch.ones(1).expand(100), "name": "text"}
    views = buffer[50:150], buffer[50:150]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial.Trial, "microseconds", lambda _, each: [-block(v) + 200 for v in each])
        assert block(tuned(triple, kernel.variant(), views, more)) == 128
    assert torch.equal(buffer, expected)


@pytest.mark.parametrize(
    ("body", "extra", "cause"),
    [
        (tuning.launch, SimpleNamespace(), "an argument is a SimpleNamespace"),
        (lambda variant, x, out: None, None, "nothing to compare"),
        (lambda variant, x, out: out.normal_(), None, "two runs of the default differ"),
    ],
)
def test_a_call_that_cannot_be_compared_runs_the_default(
    kernel, caplog, jitkern_cache, body, extra, cause
):
    ran = []

    @kernel.autotune(key=lambda *_: 0)
    def triple(variant, x, out, extra):
        ran.append(variant)
        body(variant, x, out)

    tuned(triple, kernel.variant(), *arrays(100), extra)
    assert set(ran) == {kernel.variant()} and not outcomes(jitkern_cache)
    assert cause in caplog.text


def test_a_choice_without_its_binary_makes_no_request_compile(kernel, jitkern_cache, caplog):
    triple = autotuned(kernel)
    tuned(triple, kernel.variant(), *arrays(100))
    next(path for path in entries(jitkern_cache.path) if "float32-64-" in str(path)).unlink()
    jitkern_cache.clear_memory()
    compiles = jitkern_cache.compiles
    assert triple(kernel.variant(), *arrays(100)) is kernel.variant()
    assert jitkern_cache.compiles == compiles and "`jitkern warm` builds it" in caplog.text


def test_preload_loads_the_choice_and_no_loser(kernel, jitkern_cache):
    tuned(autotuned(kernel), kernel.variant(), *arrays(100))
    jitkern_cache.clear_memory()
    assert jitkern.preload(kernel, device=0) == 2
    assert jitkern.preload(kernel, device=1) == 1


def test_a_recording_keeps_its_choice_when_a_later_one_has_none(kernel, jitkern_cache, tmp_path):
    triple, manifest = autotuned(kernel), tmp_path / "kernels.json"
    jitkern.configure(record=manifest)
    triple(kernel.variant(), *arrays(100))
    [row] = json.loads(manifest.read_text())["tuned"]
    assert (row["key"], row["gpu"], "config" in row) == (7, "Stand-in 0", False)
    tuned(triple, kernel.variant(), *arrays(100))
    jitkern_cache.clear_memory()
    jitkern.configure(cache_dir=tmp_path / "empty")
    triple(kernel.variant(), *arrays(100))
    document = json.loads(manifest.read_text())
    assert [row["config"] for row in document["tuned"]] == [{"BLOCK": 64}]
    assert [row["tile"] for row in document["declared"]] == ["32"]


def test_candidates_change_values_and_options_by_arch():
    kernel = declare(
        options=lambda values: {"num_warps": values["BLOCK"] // 32, "maxnreg": 64},
        candidates=lambda values: [
            *({"BLOCK": n} for n in (32, 64, 64, 256, values["arch"])),
            {"num_warps": 8, "maxnreg": None},
        ],
        where=lambda values: values["BLOCK"] != 256,
    )
    keys = [one.key(80) for one in candidates_of(kernel.variant(), 80)]
    assert [(key.tile, key.options) for key in keys] == [
        ("32", {"num_warps": 1, "maxnreg": 64}),
        ("64", {"num_warps": 2, "maxnreg": 64}),
        ("80", {"num_warps": 2, "maxnreg": 64}),
        ("32", {"num_warps": 8}),
    ]
    assert kernel.variants() == [kernel.variant()]


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ([64], "a candidate is a mapping"),
        ([{"block": 64}], "cannot change 'block'; choose from BLOCK, FLAW, num_warps"),
        ([{"BLOCK": 0}], "BLOCK must be a positive integer"),
        ([{"FLAW": [1]}], "FLAW must be a bool, string or finite number"),
        ([{"BLOCK": 64}] * 1001, "at most 1000 candidates"),
    ],
)
def test_a_bad_candidate_is_refused_as_it_is_declared(candidates, message):
    with pytest.raises(ValueError, match=f"kernel triple: .*{message}"):
        declare(candidates=candidates)


def test_the_decorated_function_keeps_its_signature():
    kernel, keys = declare(), []

    @kernel.autotune(key=lambda *args, **named: keys.append((args, named)))
    def triple(variant, /, x, y=2, *more, z, w: int = 4, **named):
        """Text."""
        return x, y, more, z, w, named

    for _ in range(2):
        assert triple(kernel.variant(), x=1, z=3, key=5) == (1, 2, (), 3, 4, {"key": 5})
        assert triple(kernel.variant(), 0, 1, 2, z=3, w=6) == (0, 1, (2,), 3, 6, {})
    assert keys[0] == ((1, 2), {"z": 3, "w": 4, "key": 5})
    assert (triple.__name__, triple.__doc__) == ("triple", "Text.")
    with pytest.raises(TypeError, match="a variant as its first parameter"):
        declare().autotune(key=len)(lambda *args: None)


def test_other_mistakes_are_named():
    kernel = declare()
    for options, message in [
        ({"typical": [1]}, "needs an `example`"),
        ({"tolerance": -1}, "0 or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            autotuned(kernel, **options)
    with pytest.raises(ValueError, match="needs its declaration's `candidates`"):
        autotuned(declare(candidates=[]))
    triple = kernel.autotune(key=lambda key: key)(lambda variant, key: variant)
    with pytest.raises(ValueError, match="already autotuned by"):
        autotuned(kernel)
    assert triple(kernel.variant(), (None, 1.5, "a", torch.Size([2, 3]))) is kernel.variant()
    for variant, key, error, message in [
        (declare().variant(), 0, TypeError, "a variant of triple as its first argument"),
        (kernel.variant(), [1], TypeError, "not hashable"),
        (kernel.variant(), torch.float32, TypeError, "not torch.float32"),
        (kernel.variant(), (0,) * 300, ValueError, "at most 256 items"),
    ]:
        with pytest.raises(error, match=message):
            triple(variant, key)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_another_order_of_rounding_agrees_and_a_missing_term_does_not(dtype):
    terms = torch.randn(16, 5000, dtype=torch.float64).to(dtype).double()
    exact, size = terms.sum(0).to(dtype), 2.7
    halves = (terms[:8].sum(0).to(dtype) + terms[8:].sum(0).to(dtype)).to(dtype)
    assert agrees(halves, exact, size, None) and not agrees(halves, exact, size, 1e-20)
    halves[17] -= 1
    assert not agrees(halves, exact, size, None)
    odd = torch.tensor([torch.nan, torch.inf], dtype=dtype)
    assert agrees(odd, odd, 1, None) and not agrees(odd, -odd, 1, None)
    assert not agrees(torch.tensor([1000]), torch.tensor([1001]), 1000, 0.5)
