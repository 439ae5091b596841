"""Opens the kernels' shared library. The structures here mirror kernels/kernels.h."""

import ctypes
import functools
import itertools
from ctypes import POINTER, Structure, c_char_p, c_float, c_int, c_int32, c_void_p
from pathlib import Path

from modelfleet_engine.errors import StartupError

FORMATS = {"F32": 0, "F16": 1, "BF16": 2, "int8": 3}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (*_fields(c_void_p, "data"), *_fields(c_int32, "format rows columns"))


class Product(Structure):
    _fields_ = (*_fields(c_void_p, "matrix input blocks output"), *_fields(c_int32, "tokens accumulate"))


class Runtime(Structure):
    _fields_ = _fields(c_void_p, "isa pool")


class Layer(Structure):
    _fields_ = (
        *_fields(c_void_p, "attention_norm mlp_norm"),
        *_fields(Matrix, "qkv attention_output gate_up down"),
    )


class Model(Structure):
    _fields_ = (
        *_fields(c_int32, "layer_count heads kv_heads head_dim kv_format page_count"),
        *_fields(c_float, "norm_epsilon"),
        *_fields(c_void_p, "inverse_frequencies final_norm"),
        *_fields(POINTER(Layer), "layers"),
        *_fields(Matrix, "embedding head"),
        *_fields(c_void_p, "cache residual input output rotations logits blocks"),
    )


class Batch(Structure):
    _fields_ = (
        *_fields(c_int32, "tokens outputs"),
        *_fields(c_void_p, "token_ids positions page_offsets pages output_tokens"),
    )


@functools.cache
def kernels() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(Path(__file__).with_name("libkernels.so")))
    except OSError as error:
        raise StartupError(
            f"Can't load the CPU kernels: {error}. Install modelfleet again, with a C compiler present."
        ) from error
    signatures: dict[str, tuple[type | None, list[type]]] = {
        "mf_isa": (c_void_p, [c_int]),
        "mf_isa_name": (c_char_p, [c_void_p]),
        "mf_pool_start": (c_void_p, [c_int]),
        "mf_pool_stop": (None, [c_void_p]),
        "mf_pack": (None, [POINTER(Matrix), c_int, c_int, c_void_p, c_int]),
        "mf_unpack_row": (None, [POINTER(Matrix), c_int, c_void_p]),
        "mf_multiply": (None, [POINTER(Runtime), POINTER(Product)]),
        "mf_quantize": (None, [POINTER(Runtime), c_void_p, c_void_p, c_int]),
        "mf_forward": (None, [POINTER(Runtime), POINTER(Model), POINTER(Batch)]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def supported_isas() -> dict[str, int]:
    """The instruction sets that this processor runs, fastest first, with their kernels' addresses."""
    addresses = itertools.takewhile(bool, map(kernels().mf_isa, itertools.count()))
    return {kernels().mf_isa_name(address).decode(): address for address in addresses}


def start_runtime(threads: int, isa: str | None = None) -> Runtime:
    isas = supported_isas()
    address = isas[isa or next(iter(isas))]
    pool = kernels().mf_pool_start(threads)
    if not pool:
        raise StartupError(f"Can't start {threads} threads. Lower --threads.")
    return Runtime(address, pool)


def stop_runtime(runtime: Runtime) -> None:
    kernels().mf_pool_stop(runtime.pool)
    runtime.pool = None
