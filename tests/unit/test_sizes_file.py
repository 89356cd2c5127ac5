import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leased.client.cli import sizes
from leased.client.plugin.declare import sizes_file
from leased.client.plugin.report import sizes_update
from leased.errors import BadInput
from leased.protocol import LearnedSize
from leased.terms import TOLERANCE_BYTES
from leased.text import wire_name
from leased.units import GIB, MIB

HOST = sizes_file.HostCards(cards=8, card_bytes=320 * GIB)
SIZES = st.integers(0, 2**38)
LEARNED = st.builds(
    LearnedSize,
    name=st.text(min_size=1).map(lambda text: wire_name(text).strip()).filter(bool),
    peak_bytes=st.tuples(SIZES),
    counts=st.tuples(st.integers(0, 8)),
    seconds=st.floats(0, 7200),
    allocator_only=st.booleans(),
    fixture_bytes=SIZES,
    leaves_bytes=SIZES,
    needs=st.sampled_from(["", "card", "alone"]),
)


@given(LEARNED)
def test_what_is_written_reads_back_covers_the_size_and_does_not_change_again(
    tmp_path_factory, size
):
    path = tmp_path_factory.mktemp("sizes") / "sizes.txt"
    assert sizes_update.update(path, [size], HOST) == 1
    [found] = sizes_file.read(path, may_be_missing=False).sizes.values()
    peak = size.peak_bytes[0] * bool(size.counts[0])
    assert (found.name, found.counts) == (size.name, size.counts)
    assert peak <= found.peak_bytes[0] <= peak * 1.125 + TOLERANCE_BYTES
    assert sizes_update.update(path, [size], HOST) == 0


def test_it_reads_the_same_however_it_is_typed(tmp_path):
    def read(text):
        (tmp_path / "f").write_bytes(text.encode())
        return sizes_file.read(tmp_path / "f", may_be_missing=False).sizes

    clean = read("a::b = 1.5GiB, 2 cards, 5s, pytorch only\nc = no GPU\n")
    assert (
        read("\r\n\ta::b=1.5 gb ,2 Cards,  5 S, PyTorch  only,\rc = No gpu\r\nc = no GPU") == clean
    )


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"a = 1GiB\n\nb\n", "line 3: write it like"),
        (b"a = 1,5GiB", "line 1: a number has a comma"),
        (b"a = 1GiB\r\n\xe9 = 1GiB", "line 2: it is not UTF-8"),
        (b"a = 50%", "line 1: '50%' is a share"),
        (b"a = 1GiB, quickly", "line 1: 'quickly' is not known"),
        (b"a = 1GiB # why", "line 1: a comment needs a line of its own"),
        (b"<<<<<<< HEAD\na = 1GiB", "line 1: it has a merge conflict"),
        ("a = 1GiB".encode("utf-16"), "line 1: it is not UTF-8"),
    ],
)
def test_an_error_names_its_line(tmp_path, content, complaint):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(BadInput, match=re.escape(complaint)):
        sizes_file.read(tmp_path / "f", may_be_missing=True)


def test_updates_at_the_same_time_lose_nothing(tmp_path):
    def update(n):
        size = LearnedSize(name=f"t{n}", peak_bytes=(GIB,), counts=(1,), seconds=1)
        return sizes_update.update(tmp_path / "f", [size], HOST)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(update, range(64))) == 64
    assert len(sizes_file.read(tmp_path / "f", may_be_missing=False).sizes) == 64


def test_an_update_writes_the_last_run_and_touches_nothing_else(tmp_path):
    path = tmp_path / "f"
    path.write_text("cpu = no GPU\nshrunk = 12GiB\nz=1.3 gb\n")
    path.chmod(0o664)
    after_others = LearnedSize(name="cpu", peak_bytes=(0,), counts=(0,), total_bytes=GIB)
    shrunk = LearnedSize(name="shrunk", peak_bytes=(12 * GIB, 2 * GIB), counts=(1, 1))
    assert sizes_update.update(path, [after_others, shrunk], HOST) == 1
    assert path.read_text().splitlines()[1:] == ["cpu = no GPU", "shrunk = 2GiB, 0.1s", "z=1.3 gb"]
    assert path.stat().st_mode & 0o777 == 0o664


def measured(name, gib, count=1):
    return LearnedSize(name=name, peak_bytes=(gib * GIB,), counts=(count,), seconds=0.1)


def entries(path):
    return path.read_text().splitlines()[1:]


def test_a_test_that_a_union_merge_lists_twice_gets_the_larger_of_each_figure(tmp_path):
    path = tmp_path / "f"
    path.write_text("a = 1GiB, 2 cards, 5s\nb = no GPU\na = 3GiB, needs card\nb = 1GiB\n")
    assert sizes_update.update(path, [measured("c", 1)], HOST) == 1
    assert entries(path) == [
        "a = 3GiB, 2 cards, 5s, needs card",
        "b = 1GiB, 0.1s",
        "c = 1GiB, 0.1s",
    ]


def test_a_byte_order_mark_that_a_merge_has_moved_is_no_part_of_its_line(tmp_path):
    path = tmp_path / "f"
    path.write_text("a = 1GiB\n\ufeff# theirs\n\ufeffa = 2GiB\n")
    assert sizes_update.update(path, [measured("c", 1)], HOST) == 1
    assert entries(path)[-2:] == ["a = 2GiB, 0.1s", "c = 1GiB, 0.1s"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_an_update_keeps_the_line_ends(tmp_path, end):
    path = tmp_path / "f"
    path.write_bytes(f"# mine{end}a = 1GiB{end}".encode())
    sizes_update.update(path, [measured("b", 2)], HOST)
    assert path.read_bytes().decode().split(end)[1:] == ["# mine", "a = 1GiB", "b = 2GiB, 0.1s", ""]


def test_only_the_largest_runner_lowers_a_size(tmp_path):
    def update(cards, gib, *sizes):
        sizes_update.update(tmp_path / "f", sizes, sizes_file.HostCards(cards, gib * GIB))
        return [line.removesuffix(", 0.1s") for line in entries(tmp_path / "f")]

    update(8, 80, measured("a", 10), measured("b", 10, 2), measured("c", 1))
    small = measured("a", 3), measured("b", 3), measured("c", 2)
    assert update(8, 24, *small) == ["a = 10GiB", "b = 10GiB, 2 cards", "c = 2GiB"]
    assert update(2, 80, *small) == ["a = 3GiB", "b = 10GiB, 2 cards", "c = 2GiB"]
    assert update(8, 80, *small) == ["a = 3GiB", "b = 3GiB", "c = 2GiB"]


def test_a_size_that_this_runner_could_not_hold_is_kept_whoever_wrote_it(tmp_path):
    (tmp_path / "f").write_text("a = 60GiB\nb = 2GiB, 4 cards\n")
    runs = measured("a", 20), measured("b", 2, 2)
    assert sizes_update.update(tmp_path / "f", runs, sizes_file.HostCards(2, 24 * GIB)) == 0


def test_too_many_sizes_are_refused_before_any_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes_file, "MAX_TESTS", 2)
    (tmp_path / "f").write_text("# a comment\n\na = 1GiB\nb = 1GiB\n")
    assert len(sizes_file.read(tmp_path / "f", may_be_missing=False).sizes) == 2
    (tmp_path / "f").write_text("nonsense\n" * 3)
    with pytest.raises(BadInput, match="over 2 sizes"):
        sizes_file.read(tmp_path / "f", may_be_missing=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_import_of_too_many_is_refused_before_it_is_parsed(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(sizes, "MAX_TESTS", 199_999)  # some lie across the parts that are read
    (tmp_path / "f").write_text('"name",' * 200_000, encoding=encoding)
    with pytest.raises(BadInput, match="over 199,999 sizes"):
        sizes.store(tmp_path / "f", "", replace=False)


@pytest.mark.parametrize(
    ("mib", "seconds", "entry"),
    [
        (8224, 5, "8GiB, 5s"),
        (8225, 5, "9GiB, 5s"),
        (6112, 5, "8GiB, 5s"),
        (6111, 5, "6GiB, 5s"),
        (8192, 19, "8GiB, 5s"),
        (8192, 21, "8GiB, 20s"),
    ],
)
def test_an_entry_is_rewritten_only_when_it_has_really_changed(tmp_path, mib, seconds, entry):
    (tmp_path / "f").write_text("a = 8GiB, 5s\n")
    run = LearnedSize(name="a", peak_bytes=(mib * MIB,), counts=(1,), seconds=seconds)
    sizes_update.update(tmp_path / "f", [run], HOST)
    assert entries(tmp_path / "f") == [f"a = {entry}"]


@pytest.mark.parametrize(("seconds", "entry"), [(3.0, "a = 1GiB"), (3.2, "a = 1GiB, 5s")])
def test_a_short_duration_must_also_change_by_three_seconds(tmp_path, seconds, entry):
    (tmp_path / "f").write_text("a = 1GiB\n")
    run = LearnedSize(name="a", peak_bytes=(GIB,), counts=(1,), seconds=seconds)
    sizes_update.update(tmp_path / "f", [run], HOST)
    assert entries(tmp_path / "f") == [entry]


def test_a_huge_file_is_refused_before_it_is_read(tmp_path):
    with open(tmp_path / "f", "wb") as file:
        file.truncate(257 * MIB)
    with pytest.raises(BadInput, match="at most 256 MiB"):
        sizes_file.read(tmp_path / "f", may_be_missing=False)


def test_a_test_on_the_cpu_can_need_its_turn_at_a_port(tmp_path):
    size = LearnedSize(name="a", peak_bytes=(0,), counts=(0,), seconds=0.1, needs="port")
    sizes_update.update(tmp_path / "f", [size], HOST)
    assert entries(tmp_path / "f") == ["a = no GPU, 0.1s, needs port"]


def test_the_header_is_read_whatever_its_spaces(tmp_path):
    sizes_update.update(tmp_path / "f", [], HOST)
    (tmp_path / "f").write_text((tmp_path / "f").read_text().replace(" ", "\xa0 "), "utf-8")
    assert sizes_file.read(tmp_path / "f", may_be_missing=False).largest_host == HOST
