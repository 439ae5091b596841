import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from modelfleet.telemetry.exposition import parse_lines, wanted_lines
from tests.outside_data import DATA

AWKWARD_TEXT = st.text('\\"n\n\r{},= #é\u2028a1', max_size=12)


@given(st.dictionaries(st.sampled_from(["a", "b_1", "le2"]), AWKWARD_TEXT), st.floats(allow_nan=False))
def test_what_the_official_client_writes_is_read_back(labels, value):
    registry = CollectorRegistry()
    for name in ("x:queue", "x:queue_by_reason"):
        gauge = Gauge(name, "x:queue 7", labels, registry=registry)
        (gauge.labels(**labels) if labels else gauge).set(value)
    lines = wanted_lines(generate_latest(registry).decode(), ("x:queue",))
    assert list(parse_lines(lines)) == [("x:queue", labels, value)]


@pytest.mark.parametrize("name", ["vllm-0.32.txt", "llamacpp-b9222.txt"])
def test_a_real_page_is_read_as_the_official_parser_reads_it(name):
    if not (path := DATA / "metrics" / name).exists():
        pytest.skip("the recorded metrics are not beside the checkout")
    # Without the types, which make it add _total to a counter's name.
    families = text_string_to_metric_families(path.read_text().replace("# TYPE", "#"))
    expected = [(s.name, s.labels, s.value) for family in families for s in family.samples]
    assert list(parse_lines(path.read_text())) == expected


@pytest.mark.parametrize("line", ['q{a="1"} 3 1700000000', 'q { a = "1", }\t3.0\r', 'q{a="1"}3e0'])
def test_timestamps_and_spacing_are_allowed(line):
    assert list(parse_lines(wanted_lines(line, ("q",)))) == [("q", {"a": "1"}, 3)]


@pytest.mark.parametrize("line", ['q{a="1" 3', 'q{a="1"}', "q three", "q "])
def test_a_malformed_line_has_no_value(line):
    assert [math.isnan(value) for *_, value in parse_lines(line)] == [True]


def test_no_names_want_no_lines():
    assert wanted_lines(" 1\n{} 2\n", ()) == ""
