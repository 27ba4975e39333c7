from impls.bench.harness.results import Comparison, Measurement, Report
from impls.bench.reports.summary import tabulate_summaries


def make_comparison(row_count, impls_seconds, eager_seconds, compiled_seconds):
    times = {"torch": eager_seconds, "torch.compile": compiled_seconds, "jax.nn": 0.01}
    entries = [Measurement(name, "peer", median=seconds) for name, seconds in times.items()]
    entries.append(Measurement("impls (tensors)", "variant", median=impls_seconds))
    return Comparison("softmax", "", [row_count, 3], "float32", -1, 0, entries)


def test_speedup_is_over_the_fastest_peer_of_the_same_framework():
    report = Report({}, [make_comparison(1, 1, 2, 3), make_comparison(2, 1, 9, 8)])
    [table] = tabulate_summaries(report)
    assert [row[1] for row in table.rows] == [
        "1.00 s, 2.00x torch",
        "1.00 s, 8.00x torch.compile",
        "4.00x",
        "2.00x",
    ]


def test_device_tables_relate_impls_to_its_limits():
    def make_device_comparison(op, bytes_moved, limit_name, working_bytes=None):
        entries = [
            Measurement("impls (device)", "variant", median=2.0, working_bytes=working_bytes),
            Measurement("torch", "peer", median=6.0),
            Measurement("liger", "peer", median=3.0),
            Measurement(limit_name, "limit", median=1.6),
        ]
        return Comparison(op, "", [10, 10], "float32", -1, bytes_moved, entries)

    comparisons = [
        make_device_comparison("softmax_vjp", 1200, "copy"),
        make_device_comparison("linear_cross_entropy_and_grad", 0, "matrix products", 100),
    ]
    rows, linear = tabulate_summaries(Report({}, comparisons))
    assert rows.rows == [["10 x 10 float32", "2.00 s", "120%", "1.50x liger", "3.00x"]]
    assert linear.headings[-2:] == ["time / matrix products", "memory / logits"]
    assert linear.rows[0][-2:] == ["1.25x", "0.25x"]
