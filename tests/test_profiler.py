import json

import pytest

import anfold
from anfold.profiler import ProfilerActivity, profile, record_function


def test_counts_kernels_compilations_and_memory(tmp_path):
    step, x = anfold.jit(lambda x: (x @ x).tanh()), anfold.ones(64, 64)
    label = 'a "step"\n'
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        for _ in range(3):
            with record_function(label):
                result = step(x)
    assert result.tolist() == [[1.0] * 64] * 64
    step(x)
    averages = profiler.key_averages()
    assert {row.key: row.count for row in averages} == {"compile": 1, "matmul_tanh": 3, label: 3}
    assert profiler.peak_memory >= 3 * 64 * 64 * 4
    table = averages.table(sort_by="count", row_limit=2).splitlines()
    assert len(table) == 4 and table[1].startswith("matmul_tanh") and "peak memory" in table[-1]
    profiler.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["name"] for event in events} == {"compile", "matmul_tanh", label, "memory"}


def test_refuses_what_it_cannot_do():
    with pytest.raises(RuntimeError, match="not running"):
        profile().stop()
    with pytest.raises(ValueError, match="cannot sort by"):
        profile().key_averages().table(sort_by="flops")


@pytest.mark.parametrize("wrap", [lambda function: function, anfold.jit], ids=["eager", "jit"])
def test_a_loop_whose_weights_are_packed_before_it(wrap):
    layer = anfold.nn.LSTM(64, 64)
    with anfold.profiler.profile() as profiler:
        wrap(lambda x: layer(x)[0].sum().backward())(anfold.ones(5, 16, 64))
    names = [row.key for row in profiler.key_averages()]
    assert all(names) and any("loop" in name or "recurrence" in name for name in names), names
