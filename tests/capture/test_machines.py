"""The kernel cache, other processors, and machines that cannot replay."""

import platform
from pathlib import Path

import pytest
import torch
from capture.programs import assert_same, needs_replay
from processes import output_of

import keelrl

TESTS = Path(__file__).parent.parent
SAMPLE = """
import sys, torch
from capture import programs, test_layers, test_numbers
from keelrl._capture._kernels import PROCESSOR

for seed in range(25):
    torch.set_num_threads(1 + seed % 2)
    programs.Program(seed).check()
    programs.check_product(seed)
test_layers.test_a_gradient_penalty_takes_second_derivatives()
test_numbers.test_functions_agree_with_torch_at_special_values_to_the_sign_of_zero()
test_numbers.test_activations_agree_with_torch_at_special_values()
for name, most in test_numbers.ULPS.items():
    test_numbers.test_a_function_is_within_a_few_units_in_the_last_place(name, most)
print(PROCESSOR.lanes, PROCESSOR.tile_rows, PROCESSOR.tile_vectors)
"""
AS_NEON = """
from keelrl._capture._kernels._processor import PROCESSOR, describe

ARM = describe("aarch64-unknown-linux-gnu", "generic", "+neon")
for name in ("lanes", "tile_rows", "tile_vectors"):
    object.__setattr__(PROCESSOR, name, getattr(ARM, name))
"""
FOR_ARM = """
from llvmlite import binding
from keelrl._capture._kernels import _compiler

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
try:
    binding.Target.from_triple(ARM.triple)
except RuntimeError:
    sys.exit()
print(all(_compiler.machine_code(k, "kernel", ARM)[18] == 183 for k in _compiler._addresses))
"""


def run(script, **variables):
    return output_of("-c", script, PYTHONPATH=TESTS, **variables).split()


def test_without_numbas_kernels_it_is_the_plain_function(monkeypatch):
    monkeypatch.setenv("KEELRL_KERNELS", "numpy")
    runs = []
    captured = keelrl.capture(lambda x: runs.append(1) or x * 2)
    for x in torch.randn(2, 4):
        assert_same(captured(x), x * 2)
    assert len(runs) == 2
    assert "Capturing needs" in captured.fallback


def test_on_an_old_torch_it_is_the_plain_function(monkeypatch):
    monkeypatch.setattr("keelrl._capture._function._IS_TOO_OLD", True)
    captured = keelrl.capture(torch.neg)
    assert_same(captured(torch.ones(4)), -torch.ones(4))
    assert "needs torch 2.4" in captured.fallback


@needs_replay
@pytest.mark.slow
def test_a_call_imports_numba_only_to_replay_and_never_torchs_compiler():
    script = """
import os, sys, torch, keelrl

weight = torch.ones(4, requires_grad=True)
step = keelrl.capture(lambda x: (weight * x).sum().backward())
for os.environ["KEELRL_KERNELS"] in ("numpy", "numba"):
    step(torch.ones(4))
    heavy = {"numba", "llvmlite", "sympy", "torch._dynamo"} & sys.modules.keys()
    print(step.fallback is None, *sorted(heavy))
"""
    assert run(script) == ["False", "True", "llvmlite", "numba"]


@needs_replay
@pytest.mark.parametrize("damage", ["cut short", "altered", "emptied", "cannot be written"])
def test_a_kernel_whose_file_is_unusable_is_compiled_again(damage, tmp_path, monkeypatch):
    from keelrl._capture._kernels import FailIf, _compiler

    monkeypatch.setattr(_compiler, "_cache_folder", lambda: tmp_path)
    code = _compiler._cached(FailIf(), "kernel")
    (file,) = tmp_path.iterdir()
    stored = file.read_bytes()
    if damage == "cannot be written":  # by the superuser either, as a read-only file could be
        file.unlink()
        file.mkdir()
    else:
        damaged = {"cut short": stored[:-9], "altered": stored[:-1] + b"?", "emptied": b""}
        file.write_bytes(damaged[damage])
    assert _compiler._cached(FailIf(), "kernel") == code
    assert file.is_dir() or file.read_bytes() == stored


@needs_replay
def test_it_replays_with_nowhere_to_keep_kernels(monkeypatch):
    monkeypatch.setattr("keelrl._capture._kernels._compiler._cache_folder", lambda: None)
    captured, x = keelrl.capture(lambda x: (x.erf() * x).expm1().neg()), torch.randn(3)
    assert_same(captured(x), captured.__wrapped__(x))
    assert captured.fallback is None


@needs_replay
def test_a_failure_to_compile_warns_and_runs_eagerly(monkeypatch):
    def fail(*_):
        raise RuntimeError("no such instruction")

    monkeypatch.setattr("keelrl._capture._recording.Program", fail)
    count = torch.zeros(())
    captured = keelrl.capture(lambda: count.add_(1))
    with pytest.warns(RuntimeWarning, match="no such instruction") as caught:
        captured()
    assert (captured().item(), caught[0].filename) == (2, __file__)


@needs_replay
@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("name", "features", "shape"),
    [("haswell", "+avx,+avx2,+fma", "8 6 2"), ("x86-64", "+sse2", "4 6 2")],
)
def test_the_kernels_are_right_on_older_x86_processors(name, features, shape):
    if name == "haswell" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs AVX2")
    assert run(SAMPLE, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features) == shape.split()


@needs_replay
@pytest.mark.slow
def test_the_kernels_are_right_in_neons_shape_and_compile_for_arm():
    *shape, are_for_arm = printed = run(AS_NEON + SAMPLE + FOR_ARM)
    assert printed[:3] == ["4", "5", "4"]
    if len(shape) < 3:
        pytest.skip("this llvmlite cannot compile for ARM")
    assert are_for_arm == "True"
