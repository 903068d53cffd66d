import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import cuda_checks
import numpy as np
import pytest
from numba import typeof, void

import cpcore as cp
from cpcore.study.batch import runs
from cpcore.utils.cuda import configure_compiler, has_gpu

needs_gpu = pytest.mark.skipif(not has_gpu(), reason="no CUDA device")


@needs_gpu
@pytest.mark.filterwarnings("error")
def test_gpu_field_of_view_equals_the_cpus():
    cuda_checks.check_fields_of_view(case_count=30, cells=201)


@needs_gpu
@pytest.mark.filterwarnings("error:(?s).*Grid size")
@pytest.mark.parametrize("case", ["default", "mixed", "connected"])
def test_gpu_sweep_equals_the_cpus(case):
    cuda_checks.check_sweep(case, seeds=3, frames=200, noise=[0, 0.5, 2])


@needs_gpu
def test_gpu_sweep_is_independent_of_the_buffer_size():
    with patch("cpcore.study.batch.cuda.BUFFER_BYTES", 2**21):
        cuda_checks.check_sweep("default", seeds=2, frames=40, noise=[1, 2])


def test_simulated_kernels_equal_the_cpus():
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    command = [sys.executable, "-W", "ignore:overflow", cuda_checks.__file__]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_kernels_compile_to_ptx_without_fused_multiply_add():
    """Compile each launch in place of running it. This fails if numba-cuda and NumPy mismatch."""
    pytest.importorskip("numba_cuda", reason="compiling needs the [cuda] extra")
    from numba import cuda

    from cpcore.perception.raster import cuda as view_module
    from cpcore.study.batch import cuda as batch_module

    assemblies = {}

    def compile_kernel(kernel, thread_count, *arguments):
        device = SimpleNamespace(compute_capability=(9, 0))
        get_device = patch("numba.cuda.dispatcher.get_current_device", return_value=device)
        with configure_compiler(), get_device:
            signature = void(*map(typeof, arguments))
            assemblies[kernel.py_func], _ = cuda.compile_ptx(kernel.py_func, signature, cc=(9, 0))

    class HostArray(np.ndarray):
        def copy_to_host(self):
            return np.asarray(self)

    def create_array(shape, dtype):
        return np.zeros(shape, dtype).view(HostArray)

    with (
        patch.object(view_module, "launch_kernel", compile_kernel),
        patch.object(batch_module, "launch_kernel", compile_kernel),
        patch.multiple(cuda, device_array=create_array, to_device=lambda a: a.view(HostArray)),
        patch("cpcore.utils.cuda.has_gpu", return_value=True),
    ):
        cp.field_of_view(cp.Grid(), (0, 0, 0), cp.Sensor(), backend="cuda")
        cp.sweep(cp.roundabout(), seeds=1, frames=1, backend="cuda", progress=False)
    assert len(assemblies) == 5
    for ptx in assemblies.values():
        assert ".target sm_90" in ptx and ".entry" in ptx
        assert "mul.f32" not in ptx  # ptxas may fuse it with an addition, unlike mul.rn.f32.


@pytest.mark.skipif(has_gpu(), reason="there is a CUDA device")
def test_cuda_backend_without_a_gpu_is_rejected():
    with pytest.raises(RuntimeError, match="no CUDA device"):
        cp.field_of_view(cp.Grid(), (0, 0, 0), cp.Sensor(), backend="cuda")
    with pytest.raises(RuntimeError, match="no CUDA device"):
        cp.sweep(cp.roundabout(), backend="cuda")


def test_cuda_backend_names_the_feature_that_needs_the_cpu():
    options = {"seeds": 1, "frames": 1, "noise": 0, "progress": False}
    with (
        patch("cpcore.utils.cuda.has_gpu", return_value=True),
        pytest.warns(UserWarning, match="does not support a channel or link"),
    ):
        table = cp.sweep(cp.roundabout(), backend="cuda", loss=0.5, **options)
    assert table.attrs["backend"] == "cpu"


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"seeds": 1}, "cpu"), ({"seeds": 100}, "cuda"), ({"seeds": 100, "fusion": "robust"}, "cpu")],
)
def test_auto_backend_selects_the_gpu_for_large_batched_sweeps(options, expected):
    sweep_module = sys.modules["cpcore.study.sweep"]
    with (
        patch.object(runs, "has_gpu", return_value=True),
        patch.object(sweep_module, "_compute_runs", side_effect=InterruptedError) as compute_runs,
        pytest.raises(InterruptedError),
    ):
        cp.sweep(cp.roundabout(), workers=1, **options)
    assert compute_runs.call_args.args[0].backend == expected
