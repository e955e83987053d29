"""Tensors that only TensorFlow publishes, in events that are made here as it makes them."""

import numpy as np
import pytest
from helpers import assert_same
from typer.testing import CliRunner

import graphdsl as gd
from graphdsl.cli import app
from graphdsl.debug import OpaqueTensor, read_dump
from graphdsl.debug.tfdbg import service
from graphdsl.debug.tfdbg.listener import Listener
from graphdsl.formats import protos


def event(dtype, shape, content=b"", debug_op="DebugIdentity"):
    tensor = {
        "dtype": dtype,
        "tensor_shape": {"dim": [{"size": size} for size in shape]},
        "tensor_content": content,
    }
    metadata = {"plugin_data": {"content": b'{"numChunks": 1}'}}
    value = {"node_name": f"v:0:{debug_op}", "tensor": tensor, "metadata": metadata}
    return protos.Event(summary={"value": [value]}).SerializeToString()


def write(folder, content, debug_op="DebugIdentity"):
    (folder / "_tfdbg_device_,cpu").mkdir()
    (folder / "_tfdbg_device_,cpu" / f"v_0_{debug_op}_1").write_bytes(content)


def shown(folder):
    result = CliRunner().invoke(app, ["dump", str(folder)])
    assert result.exit_code == 0, result.output
    _, row, total = result.stdout.splitlines()
    return " ".join(row.split()[3:]), total


OPAQUE = {
    "resource[]": (event("DT_RESOURCE", [], b"handle"), OpaqueTensor("resource", ())),
    "variant[]": (event("DT_VARIANT", [], b"list"), OpaqueTensor("variant", ())),
    "qint8[2]": (event("DT_QINT8", [2], b"ab"), OpaqueTensor("qint8", (2,))),
    "dtype99[1]": (event(99, [1], b"a"), OpaqueTensor("dtype99", (1,))),
    "float32[2] uninitialised": (event("DT_FLOAT", [2]), OpaqueTensor("float32", (2,), False)),
    "string[] uninitialised": (event("DT_STRING", []), OpaqueTensor("string", (), False)),
}


@pytest.mark.parametrize("row", OPAQUE)
def test_a_dumped_tensor_with_no_array(row, tmp_path):
    content, expected = OPAQUE[row]
    write(tmp_path, content)
    assert [each.value for each in read_dump(tmp_path)] == [expected]
    assert shown(tmp_path) == (row, "0 of 1 unhealthy")


def test_streamed_tensors_with_no_array():
    arrived, (contents, expected) = [], zip(*OPAQUE.values(), strict=True)
    with (
        Listener([], len, lambda _, value: arrived.append(value)).serving(0) as url,
        service.grpc.insecure_channel(
            url.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)]
        ) as channel,
    ):
        list(channel.stream_stream(f"/{service.NAME}/{service.METHOD}")(iter(contents)))
    assert tuple(arrived) == expected


def test_an_empty_tensor_is_not_uninitialised(tmp_path):
    write(tmp_path, event("DT_FLOAT", [0, 2]))
    assert_same(read_dump(tmp_path)[0].value, np.empty((0, 2)), np.float32)


def test_complex_numbers(tmp_path):
    array = np.array([1 + 2j, complex(0, np.nan), complex(np.inf, 0)])
    write(tmp_path, event("DT_COMPLEX128", [3], array.tobytes()))
    assert_same(read_dump(tmp_path)[0].value, array, np.complex128)
    assert shown(tmp_path) == ("complex128[3] ! 1 NaN, 1 inf", "1 of 1 unhealthy")


def test_the_summary_of_an_uninitialised_tensor(tmp_path):
    summary = np.array([*[0] * 8, np.inf, -np.inf, np.nan, np.nan, 1, 1, 2])
    write(tmp_path, event("DT_DOUBLE", [15], summary.tobytes()), "DebugNumericSummary")
    assert shown(tmp_path) == ("float32[2] uninitialised", "0 of 1 unhealthy")


@pytest.mark.parametrize(
    "content",
    [event("DT_INVALID", []), event("DT_FLOAT", [-1]), event("DT_COMPLEX64", [2], bytes(8))],
    ids=["no dtype", "negative size", "too few elements"],
)
def test_a_damaged_tensor_is_still_refused(content, tmp_path):
    write(tmp_path, content)
    with pytest.raises(gd.LoadError, match="its tensor cannot be read"):
        read_dump(tmp_path)[0].value
