import ctypes
import platform
from pathlib import Path

import numpy as np
import pytest

from modelfleet_engine.backends.native import library
from modelfleet_engine.backends.native.cores import quota_cores
from modelfleet_engine.backends.native.memory import Memory
from modelfleet_engine.model.checkpoint import StoredTensor


@pytest.fixture(params=library.supported_isas())
def runtime(request):
    runtime = library.start_runtime(3, request.param)
    yield runtime
    library.stop_runtime(runtime)


def stored(folder, values, dtype):
    if dtype == "BF16":
        data = (values.view(np.uint32) >> 16).astype(np.uint16)
    else:
        data = values.astype({"F32": np.float32, "F16": np.float16}[dtype])
    data.tofile(folder / "tensor")
    return StoredTensor(folder / "tensor", dtype, data.shape, 0, data.nbytes)


def rounded_to_int8(values, scale_dtype):
    rows, columns = values.shape
    blocks = np.pad(values, ((0, 0), (0, -columns % 32))).reshape(rows, -1, 32)
    largest = np.abs(blocks).max(axis=2, keepdims=True)
    steps = np.rint(blocks * (np.float32(127) / np.maximum(largest, np.float32(1e-30))))
    return (steps * (largest / 127).astype(scale_dtype)).reshape(rows, -1)[:, :columns]


def multiply(runtime, matrix, inputs):
    blocks = np.zeros((len(inputs), -(-matrix.columns // 32) * 36), np.uint8)
    for row, target in zip(inputs, blocks, strict=True):
        library.kernels().mf_quantize(runtime, target.ctypes.data, row.ctypes.data, len(row))
    output = np.full((len(inputs), matrix.rows), np.nan, np.float32)
    pointers = (array.ctypes.data for array in (inputs, blocks, output))
    library.kernels().mf_multiply(
        runtime, library.Product(ctypes.addressof(matrix), *pointers, len(inputs), 0)
    )
    return output


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("shape", [(1, 1), (16, 32), (37, 45), (210, 576)])
def test_products_match_numpy_whatever_the_batch(runtime, tmp_path, shape, dtype, quantization):
    random = np.random.default_rng(0)
    tensor = stored(tmp_path, random.standard_normal(shape, np.float32), dtype)
    memory = Memory()
    matrix = memory.matrix(tensor, quantization=quantization)
    inputs = random.standard_normal((53, shape[1]), np.float32)
    inputs[7] = 0
    weights, seen = tensor.read_float32(), inputs
    if quantization:
        weights, seen = rounded_to_int8(weights, np.float16), rounded_to_int8(inputs, np.float32)

    output = multiply(runtime, matrix, inputs)

    np.testing.assert_allclose(output, seen.astype(np.float64) @ weights.T, atol=2e-4)
    for tokens in range(1, 8):
        np.testing.assert_array_equal(multiply(runtime, matrix, inputs[-tokens:]), output[-tokens:])


def test_int8_products_do_not_saturate(runtime, tmp_path):
    memory = Memory()
    matrix = memory.matrix(stored(tmp_path, np.full((16, 64), -127, np.float32), "F32"), quantization="int8")
    assert (multiply(runtime, matrix, np.full((1, 64), 127, np.float32)) == -64 * 127 * 127).all()


def test_every_finite_float16_is_read_exactly(runtime, tmp_path):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = halves[np.isfinite(halves)].astype(np.float32)[:, None]
    memory = Memory()
    matrix = memory.matrix(stored(tmp_path, values, "F16"), quantization=None)
    np.testing.assert_array_equal(multiply(runtime, matrix, np.ones((1, 1), np.float32)), values.T)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_avx2_comes_first_where_the_processor_has_it():
    has_avx2 = {"avx2", "fma", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split())
    assert list(library.supported_isas()) == (["avx2", "portable"] if has_avx2 else ["portable"])


@pytest.mark.parametrize(
    ("memberships", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/app", {"pod/cpu.max": "100000 100000", "pod/app/cpu.max": "max 100000"}, 1),
        ("4:cpu,cpuacct:/pod", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ("", {}, None),
    ],
)
def test_the_cpu_quota_is_read_from_either_cgroup_version(tmp_path, memberships, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert quota_cores(tmp_path, memberships) == cores
