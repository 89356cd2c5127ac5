import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leased.daemon import wire
from leased.driver.simulated import Simulated
from leased.errors import BadInput
from leased.protocol import AcquireCall, PlanCall
from leased.rpc import leased_pb2 as pb
from leased.settings import Settings, load_settings
from leased.terms import MAX_NAME_LENGTH
from leased.text import printable, wire_name
from leased.units import (
    GIB,
    MAX_BYTES,
    MIB,
    Size,
    advertised_bytes,
    format_duration,
    format_size,
    parse_duration,
    parse_size,
)

spaces = st.text(" \t\N{NO-BREAK SPACE}", max_size=3)
near_misses = st.text("0123456789.,-+e %kmgtibshdKMGB\n\N{ARABIC-INDIC DIGIT ONE}", max_size=12)


@given(
    st.integers(0, 1000),
    st.sampled_from("kmgt"),
    st.sampled_from(["", "b", "i", "ib"]),
    spaces,
    st.booleans(),
)
def test_sizes_are_binary_whatever_the_spelling(number, prefix, suffix, space, upper):
    text = f"{space}{number}{space}{prefix}{suffix}{space}"
    expected = number * 1024 ** ("kmgt".index(prefix) + 1)
    assert parse_size(text.upper() if upper else text) == Size(expected)


@given(near_misses | st.text())
def test_a_size_or_duration_is_read_or_clearly_refused(text):
    for parse, is_sane in (
        (parse_size, lambda size: 0 <= size.bytes <= MAX_BYTES and 0 <= size.fraction <= 1),
        (parse_duration, lambda seconds: 0 <= seconds < 1e9),
    ):
        try:
            assert is_sane(parse(text))
        except BadInput as error:
            assert str(error).isprintable()


@given(st.integers(0, 2**40))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)).bytes == pytest.approx(size, rel=0.05, abs=MIB)


@given(st.floats(0, 1e7))
def test_a_printed_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.25, abs=0.06)


def test_a_duration_is_printed_in_the_unit_that_suits_it():
    lengths = 9.94, 10.4, 119, 120, 3500, 5400, 172_000, 216_000
    assert " ".join(map(format_duration, lengths)) == "9.9s 10s 119s 2m 58m 1.5h 47.8h 2.5d"


@pytest.mark.parametrize(("usable", "sold_as"), [(79.2, 80), (21.7, 24), (21.5, 22), (11.6, 12)])
def test_a_card_is_known_by_the_size_that_it_is_sold_as(usable, sold_as):
    assert advertised_bytes(int(usable * GIB)) == sold_as * GIB


@given(st.integers(0, 99), st.integers(0, 99), spaces)
def test_durations_add_up(hours, minutes, space):
    assert parse_duration(f"{hours}H{space}{minutes}{space}min") == hours * 3600 + minutes * 60


@pytest.mark.parametrize(
    ("text", "advice"),
    [(10, "10GiB"), ("1,5G", "without a comma"), ("-1G", "like 10GiB"), ("0%", "above 0%"),
     ("9999TiB", "larger than any"), ("1" * 10**6, "over 64 characters")],
    ids=lambda value: str(value)[:10],
)  # fmt: skip
def test_a_wrong_size_shows_the_right_form(text, advice):
    with pytest.raises(BadInput, match=advice):
        parse_size(text)


@given(st.text(st.characters(), max_size=50), st.integers(1, 100))
def test_names_become_printable_and_short_and_stay_distinct(text, times):
    one, other = wire_name(text * times + "a"), wire_name(text * times + "b")
    assert one.isprintable() and len(one) <= MAX_NAME_LENGTH and one != other
    assert wire.name(one) == printable(one) == one


names = st.sampled_from(
    sorted({f.name for m in pb.DESCRIPTOR.message_types_by_name.values() for f in m.fields})
)
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4)
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=3),
    max_leaves=8,
)
calls = st.sampled_from(list(pb.Call.DESCRIPTOR.fields)).flatmap(
    lambda kind: st.dictionaries(
        st.sampled_from([*kind.message_type.fields_by_name, "new"]), values, max_size=3
    ).map(lambda body: json.dumps({kind.name: body}).encode())
)


@given(st.binary() | calls)
def test_any_line_becomes_events_or_a_clear_error(line):
    try:
        call = wire.parse_line(line)
        if isinstance(call, AcquireCall):
            wire.check_first_card(call, {"GPU-0"})
            assert call.timeout_seconds >= 0
        elif isinstance(call, PlanCall):
            wire.planned(1, call)
    except BadInput as error:
        assert str(error).isprintable()


def test_any_spelling_of_proto3_json_will_do():
    usual = b'{"acquire": {"demand": {"memory_bytes": 5}}}'
    other = b'{"acquire": {"demand": {"memoryBytes": "5"}}}\r'
    assert wire.parse_line(usual) == wire.parse_line(other)
    assert wire.parse_line(other).demand.memory_bytes == 5


def test_a_misspelt_field_is_refused_by_name():
    with pytest.raises(BadInput, match="memory_byte"):
        wire.parse_line(b'{"acquire": {"demand": {"memory_byte": 5}}}')


def test_simulated_cards_are_written_like_the_rigs():
    driver = Simulated("2 X 24gb, 80GiB")
    assert [driver.describe(n)[0].capacity_bytes // GIB for n in range(driver.start())] == [
        24,
        24,
        80,
    ]
    for text in ("", "2x", "0x1GiB", "2x24", "2x50%", "1,5GiB", "99x1GiB"):
        with pytest.raises(BadInput):
            Simulated(text)


def test_a_config_reads_the_same_however_it_was_saved(tmp_path):
    text = 'Cards = [0, "GPU-ab"]\n\nheadroom = " 1 gb"\nhistory = "2 days"\n[multi-gpu-environment]\nA = 1\n'
    (tmp_path / "c").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_settings(tmp_path / "c") == Settings(("0", "GPU-ab"), GIB, 172800, {"A": "1"})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('hedroom = "1GiB"', "unknown key 'hedroom': did you mean headroom"),
        ("headroom = 256", "headroom: 256 is not a size"),
        ("headroom = 1GiB", "not TOML.*line 1"),
        pytest.param("cards = " + "[" * 5000, "nested too deeply", id="brackets"),
        pytest.param("headroom = " + "9" * 5000, "number that is too long", id="digits"),
        pytest.param(
            "headroom = 0x" + "9" * 5000, "headroom: a number of over 64 digits", id="hex"
        ),
        pytest.param(f"cards = [0x{'9' * 5000}]", "cards: the value is far too large", id="card"),
        ('keep_sizes = "0d"', "would forget every size"),
        ('keep_sizes = "6M"', "keep_sizes: '6M' could be months or minutes"),
        ('history = "1 M"', "could be months or minutes"),
        ("cards = 0", "cards: write a list"),
        ("history = true", "history: True is not a duration"),
        ('[multi_gpu_environment]\nhistory = "1d"', "move it above"),
        ("[multi_gpu_environment]\nA = true", "A needs text in quotes"),
    ],
)
def test_a_wrong_key_or_value_is_named(tmp_path, text, complaint):
    (tmp_path / "c").write_text(text)
    with pytest.raises(BadInput, match=complaint):
        load_settings(tmp_path / "c")


@pytest.mark.parametrize(
    ("key", "allowed", "refused"),
    [("context", "4GiB", "4.1GiB"), ("listing_share", "1%", "0.9%"), ("max_hold", "1s", "900ms")],
)
def test_a_value_is_allowed_up_to_its_bound(tmp_path, key, allowed, refused):
    (tmp_path / "c").write_text(f'{key} = "{allowed}"')
    assert load_settings(tmp_path / "c") != Settings()
    (tmp_path / "c").write_text(f'{key} = "{refused}"')
    with pytest.raises(BadInput, match=key):
        load_settings(tmp_path / "c")


@pytest.mark.parametrize(
    ("line", "allowed", "refused"),
    [
        ("max_leases_per_card =", 1, 0),
        ("max_leases_per_card =", 1000, 1001),
        ("users.a.weight =", 0.01, 0.009),
        ("users.a.weight =", 100, 101),
    ],
)
def test_a_number_is_allowed_up_to_its_bound(tmp_path, line, allowed, refused):
    (tmp_path / "c").write_text(f"{line} {allowed}")
    assert load_settings(tmp_path / "c") != Settings()
    (tmp_path / "c").write_text(f"{line} {refused}")
    with pytest.raises(BadInput, match="is not a number from"):
        load_settings(tmp_path / "c")


def test_a_file_of_over_1_mib_is_no_config(tmp_path):
    (tmp_path / "c").write_text("#" * MIB)
    assert load_settings(tmp_path / "c") == Settings()
    (tmp_path / "c").write_text("#" * (MIB + 1))
    with pytest.raises(BadInput, match="over 1 MiB"):
        load_settings(tmp_path / "c")


def test_an_error_quotes_only_the_beginning_of_a_long_line():
    with pytest.raises(BadInput, match="x" * 100) as raised:
        wire.parse_line(b'{"%s": 1}' % (b"x" * 5000))
    assert "x" * 200 not in str(raised.value)


@pytest.mark.parametrize(
    ("allowed", "refused"),
    [({"job_name": "x" * 1024}, {"job_name": "x" * 1025}), ({"ranks": 64}, {"ranks": 65})],
    ids=["a name's length", "cards"],
)
def test_a_field_is_allowed_up_to_its_bound(allowed, refused):
    wire.parse_line(json.dumps({"hello": allowed}).encode())
    with pytest.raises(BadInput, match=r"over 1024 characters|between 0 and 64"):
        wire.parse_line(json.dumps({"hello": refused}).encode())
