"""What the Python package adds to the library: taking tensors as they are, and options as Python code has them."""

import ctypes
import os
import pickle
import re
import subprocess
import sys
import weakref
from types import MappingProxyType

import ml_dtypes
import numpy as np
import pytest
import torch
from refusals import refused
from safetensors.torch import load_file, save_file
from tensors import assert_same_state, assert_untouched, message_for, random_weight
from three_layers import FIRST, LAST, OPTIONS, as_bytes, model, quantized

import loadquant
from loadquant import ErrorCode, LoadquantError, _ffi


def run_python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_functions_and_constants_match_the_header(root):
    header = (root / "include" / "loadquant.h").read_text()
    declarations = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    counts = {
        name: 0 if arguments == "void" else arguments.count(",") + 1
        for name, arguments in re.findall(r"\b(lq_\w+)\(([^)]*)\);", declarations)
    }
    assert counts == {name: len(types) - 1 for name, types in _ffi.FUNCTIONS.items()}
    assert {name: int(number) for name, number in re.findall(r"#define LQ_DTYPE_(\w+) (\d+)", header)} == _ffi.DTYPES
    errors = {name: int(number) for name, number in re.findall(r"#define LQ_ERROR_(\w+) (\d+)", header)}
    assert errors == {code.name: code.value for code in ErrorCode}
    assert _ffi.library().lq_version().decode() == loadquant.__version__


@pytest.mark.integration
def test_the_structs_match_the_header(root, tmp_path):
    header = (root / "include" / "loadquant.h").read_text()
    facts = [f"sizeof(lq_entry) == {_ffi.PACKED_ENTRY.size}"]
    for name in ["DEVICE_CPU", "DEVICE_CUDA", "ENTRY_OVERWRITE", "ENTRY_TABLE_OWNED", "AMAX_TENSOR", "AMAX_ROWS"]:
        facts.append(f"LQ_{name} == {getattr(_ffi, name)}")
    for struct in [_ffi.Entry, _ffi.Progress, _ffi.Pair, _ffi.Step, _ffi.Hooks, _ffi.Encoding, _ffi.Buffer]:
        name = f"lq_{struct.__name__.lower()}"
        facts.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        facts += [f"offsetof({name}, {field}) == {getattr(struct, field).offset}" for field, _ in struct._fields_]
    source = tmp_path / "layout.c"
    source.write_text(header + "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts))
    subprocess.run(["cc", "-fsyntax-only", source], check=True)


def test_numpy_alone_is_enough():
    run_python("""
import sys
import loadquant
assert not {"torch", "numpy"} & set(sys.modules)
sys.modules["ml_dtypes"] = None
import numpy as np
source = np.random.default_rng(0).normal(size=(128, 128)).astype(np.float16)
for format in ["mxfp8", "fp8"]:
    state, options = {"proj.weight": source}, dict(recipe="all-linear", format=format, target="sm_120")
    assert loadquant.quantize_state_dict(state, **options).converted == 1
    assert state["proj.weight"].dtype == np.uint8
    assert loadquant.quantize_state_dict(state, **options).converted == 0
    try:
        loadquant.dequantize_state_dict(state, "bf16")
    except loadquant.LoadquantError as error:
        assert error.tensor == "proj.weight" and "ml_dtypes" in str(error)
    else:
        raise AssertionError("numpy has no bfloat16")
    assert loadquant.dequantize_state_dict(state, np.float16).converted == 1
    assert list(state) == ["proj.weight"]
    np.testing.assert_allclose(state["proj.weight"], source, rtol=0.07, atol=1e-3)
assert "torch" not in sys.modules
""")


def test_a_missing_library_is_named(tmp_path):
    code = """
import loadquant
try:
    loadquant.probe()
except loadquant.LoadquantError as error:
    assert error.code == loadquant.ErrorCode.IO and "gone.so" in str(error)
else:
    raise AssertionError("a library was loaded")
"""
    run_python(code, LOADQUANT_LIBRARY=str(tmp_path / "gone.so"))


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def record_field(array):
    records = np.zeros(array.shape, [("pad", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


NUMPY_VIEWS = {
    "plain": lambda array: array,
    "transposed": lambda array: array.T,
    "reversed": lambda array: array[::-1, ::-2],
    "broadcast": lambda array: np.broadcast_to(array[3], array.shape),
    "read-only": read_only,
    "big-endian": lambda array: array.astype(">f4"),
    "odd strides": record_field,
}


@pytest.mark.parametrize("view", NUMPY_VIEWS)
def test_any_numpy_array_gives_the_bytes_of_a_plain_tensor(view):
    array = NUMPY_VIEWS[view](random_weight(128, 256, dtype=torch.float32).numpy())
    plain = torch.from_numpy(np.array(array, np.float32, order="C"))
    state = quantized({FIRST: array})
    assert all(isinstance(value, np.ndarray) for value in state.values())
    assert as_bytes(state) == as_bytes(quantized({FIRST: plain}))
    np.testing.assert_array_equal(array, plain.numpy())


def test_ml_dtypes_are_read_and_written():
    weight = random_weight(128, 128)
    state = quantized({FIRST: weight.view(torch.int16).numpy().view(ml_dtypes.bfloat16)})
    expected = quantized({FIRST: weight})
    assert state[FIRST].dtype == ml_dtypes.float8_e4m3fn
    assert as_bytes(state) == as_bytes(expected)
    loadquant.dequantize_state_dict(state)
    loadquant.dequantize_state_dict(expected, torch.bfloat16)
    assert state[FIRST].dtype == ml_dtypes.bfloat16
    assert as_bytes(state) == as_bytes(expected)


TORCH_VIEWS = {
    "parameter": torch.nn.Parameter,
    "with a graph": lambda weight: weight.requires_grad_() * 2,
    "inference": torch.inference_mode()(torch.clone),
    "transposed": lambda weight: weight.t(),
    "sliced": lambda weight: weight[64:, 1::2],
    "expanded": lambda weight: weight[3].expand(128, -1),
    "negated": lambda weight: torch.complex(weight, weight).conj().imag,
}


@pytest.mark.parametrize("view", TORCH_VIEWS)
def test_any_torch_view_gives_the_bytes_of_a_plain_tensor(view):
    tensor = TORCH_VIEWS[view](random_weight(192, 256, dtype=torch.float32))
    assert_same_state(quantized({FIRST: tensor}), quantized({FIRST: torch.tensor(tensor.tolist())}))


def test_sources_are_not_copied(monkeypatch):
    state = {FIRST: random_weight(128, 128).t(), LAST: read_only(np.ones((128, 128), np.float16))[::-1]}
    expected, addresses, call = [state[FIRST].data_ptr(), state[LAST].ctypes.data], [], _ffi.call

    def spy(function, *arguments):
        if function == "lq_run_steps":
            addresses.append(arguments[4][0].data)
        call(function, *arguments)

    monkeypatch.setattr(_ffi, "call", spy)
    quantized(state)
    assert sorted(addresses) == sorted(expected)


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


def freed(weight):
    view = weight.repeat(2, 1)[128:]
    view.untyped_storage().resize_(0)
    return view


# Each with the data that its error must name.
UNREADABLE = {
    "meta": (lambda weight: weight.to("meta"), ["meta"]),
    "sparse": (lambda weight: weight.to_sparse(), ["sparse_coo"]),
    "subclass": (Wrapper, ["Wrapper"]),
    "freed": (freed, []),
    "masked": (lambda weight: np.ma.masked_less(weight.float().numpy(), 0), []),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_tensor_is_refused_first_and_only_if_needed(case):
    state, (make, data) = model(), UNREADABLE[case]
    state[LAST] = make(state[LAST])
    before = dict(state)
    assert loadquant.plan(state, **OPTIONS).converted == 3
    with refused(ErrorCode.UNSUPPORTED, *data, tensor=LAST):
        quantized(state)
    assert_untouched(state, before)
    assert quantized(state, exclude="blocks.2.*")[LAST] is before[LAST]


def test_other_values_pass_through():
    others = {
        "step": 3,
        7: random_weight(128, 128),
        "none.weight": None,
        "complex.weight": torch.zeros(128, 128, dtype=torch.complex128),
        "text.weight": np.full((128, 128), "a"),
        "lazy.weight": torch.nn.UninitializedParameter(),
        "scalar": torch.tensor(1.0),
        "empty": torch.empty(0, 4),
    }
    state = model() | others
    assert loadquant.quantize_state_dict(state, **OPTIONS).converted == 3
    assert all(state[name] is value for name, value in others.items())


def test_a_value_that_is_no_tensor_is_not_overwritten():
    state = model() | {LAST + "_scale": 1.0}
    before = dict(state)
    with refused(ErrorCode.UNSUPPORTED, "weight_scale", tensor=LAST):
        quantized(state)
    assert_untouched(state, before)


def test_each_source_is_dropped_before_the_next_step():
    state, alive = model(), []
    sources = [weakref.ref(weight) for weight in state.values()]

    def count(_name, tensor):
        alive.append(sum(source() is not None for source in sources))
        return tensor

    quantized(state, transform=count)
    assert alive == [3, 2, 1]
    assert [source() for source in sources] == [None] * 3


def test_metadata_is_read_and_updated():
    state = quantized(model(), format="fp8")
    layers = [name.removesuffix(".comfy_quant") for name in state if name.endswith(".comfy_quant")]
    for layer in layers:
        del state[layer + ".comfy_quant"]
    marks = ",".join(f'"{layer}":{{"format":"float8_e4m3fn"}}' for layer in layers)
    metadata = {"author": "é", "_quantization_metadata": f'{{"format_version":"1.0","layers":{{{marks}}}}}'}
    assert loadquant.dequantize_state_dict(state, metadata=metadata).converted == 3
    assert sorted(state) == sorted(model())
    assert metadata == {"author": "é"}


def test_it_works_in_another_thread_and_after_fork():
    run_python("""
import os
from concurrent.futures import ThreadPoolExecutor
import loadquant, numpy as np
def job():
    state = {"proj.weight": np.ones((1024, 1024), np.float32)}
    return loadquant.quantize_state_dict(state, recipe="all-linear", format="int8", target="sm_120").converted
with ThreadPoolExecutor() as pool:
    assert pool.submit(job).result() == 1
parent = loadquant._ffi.context().value
if os.fork() == 0:
    os._exit(0 if job() == 1 and loadquant._ffi.context().value != parent else 1)
assert os.wait()[1] == 0
""")


@pytest.mark.parametrize(
    ("option", "value"),
    [("keep_frist", 1), ("keep_first", "one"), ("threads", object()), ("budget", float("nan")), ("include", b"blocks")],
)
def test_a_bad_option_is_named(option, value):
    with refused(ErrorCode.INVALID_OPTIONS, option):
        quantized(model(), **{option: value})


# Each with the argument, key or type that its error must name.
MISUSES = [
    ("progress", lambda: quantized(model(), progress=1)),
    ("metadata", lambda: quantized(model(), metadata=[])),
    ("epoch", lambda: quantized(model(), metadata={"epoch": 1})),
    ("comment", lambda: quantized(model(), metadata={"comment": "a\0b"})),
    ("mappingproxy", lambda: quantized(MappingProxyType(model()))),
    ("with_nul", lambda: quantized({"with_nul\0.weight": torch.ones(1)})),
    ("ud800", lambda: quantized({"\ud800": torch.ones(1)})),
    ("complex", lambda: loadquant.plan(3j)),
    ("NoneType", lambda: loadquant.inspect(None)),
    ("complex", lambda: loadquant.recipes(3j)),
]


@pytest.mark.parametrize(("named", "action"), MISUSES)
def test_a_bad_argument_is_named(named, action):
    with refused(ErrorCode.INVALID_ARGUMENT, named):
        action()


def test_dequantizing_to_integers_is_refused():
    with refused(ErrorCode.INVALID_OPTIONS, "int8"):
        loadquant.dequantize_state_dict({}, torch.int8)


def test_options_take_the_types_that_python_code_has():
    options = OPTIONS | {"recipe": loadquant.recipes("all-linear"), "threads": np.int64(1), "budget": None}
    assert loadquant.plan(model(), **options, include={"blocks.0.*"}, device=torch.device("cpu")).converted == 1
    assert "all-linear" in [recipe["name"] for recipe in loadquant.recipes()]


def test_reports_and_errors_survive_pickling():
    original = loadquant.plan(model(), **OPTIONS)
    report = pickle.loads(pickle.dumps(original))
    assert (report.converted, report.recipe, report.config) == (3, "all-linear", None)
    assert report.bytes_before == 3 * 128 * 128 * 2 > report.bytes_after
    assert [layer["name"] for layer in report.layers] == list(model())
    assert (report.to_dict(), str(report)) == (original.to_dict(), str(original))
    assert report.warning_codes == report["warning_codes"] == ["unknown-model"]
    assert "mxfp8" in str(report) and report.summary["result"] in str(report)
    assert str(report) != report.details() == original.details()
    with pytest.raises(LoadquantError) as caught:
        quantized({FIRST: torch.full((128, 128), torch.nan)})
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.tensor, str(error)) == (ErrorCode.NON_FINITE, FIRST, str(caught.value))


def test_the_probe_finds_a_gpu_or_says_why_not():
    answer = loadquant.probe()
    assert answer.gpus or (answer.reason and answer.reason in str(answer))


def test_files_are_planned_converted_and_inspected(tmp_path):
    source, output = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file(model(), source)
    assert loadquant.plan(source, **OPTIONS).converted == loadquant.convert(source, output, **OPTIONS).converted == 3
    with refused(ErrorCode.IO, output.name):
        loadquant.convert(source, output, **OPTIONS)
    loadquant.convert(source, output, overwrite=True, **OPTIONS | {"format": "fp8"})
    assert_same_state(load_file(output), quantized(model(), format="fp8"))
    assert loadquant.inspect(output, against=source).faults == []


def test_the_measured_error_and_an_inspection_s_warnings_are_fields(tmp_path):
    assert loadquant.plan(model(), **OPTIONS).error is None
    error = loadquant.quantize_state_dict(model(), **OPTIONS).error
    assert error.keys() == loadquant.MeasuredError.__annotations__.keys()
    assert 0.02 < error["typical"] <= error["worst"] < 0.04 and error["worst_layer"] in model()
    nf4 = {FIRST: torch.ones(8192, 1, dtype=torch.uint8), FIRST + ".absmax": torch.ones(256)}
    save_file(nf4, tmp_path / "nf4.safetensors")
    assert FIRST in message_for(loadquant.inspect(tmp_path / "nf4.safetensors"), "foreign-format")
