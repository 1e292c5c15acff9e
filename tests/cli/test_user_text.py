"""The reader of users' text gives what was written, or names the file and the fix."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep import InputError
from lockstep.user_text import Row, read_rows, read_text


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")

    def save(content, name="table.csv"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_unicode_text_is_read_as_it_was_written(saved, encoding, end):
    assert read_text(saved(f"a läuft{end}走る{end}".encode(encoding))) == "a läuft\n走る\n"


@pytest.mark.parametrize(("text", "encoding"), [("идёт", "cp1251"), ("歩く", "shift_jis"), ("hüpft", "cp1252")])
def test_an_older_encoding_is_refused_with_its_line_and_never_guessed(saved, text, encoding):
    with pytest.raises(InputError, match=r"table\.csv, line 2: .* Save the file as UTF-8"):
        read_text(saved(f"first\n{text}\n".encode(encoding)))


@given(
    separator=st.sampled_from(",;\t|"),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["Birds of 2024"]], [["Survey, north shore"], []]]),
    gap=st.sampled_from([[], [[]], [["", "", ""]]]),
    names=st.lists(st.sampled_from(["wren", "gull, great", "Anna's hummingbird", 'a "tit"']), min_size=3, max_size=6),
)
def test_a_table_gives_its_cells_however_it_was_saved(saved, separator, end, quoting, title, gap, names):
    rows = [*title, ["file", "bird", "kg"], *gap, *([f"{at}.png", name, "0,5"] for at, name in enumerate(names))]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end, quoting=quoting).writerows(rows)
    assert read_rows(saved(text.getvalue())) == [Row(line, cells) for line, cells in enumerate(rows, 1)]


def test_spaces_separate_cells_only_on_request(saved):
    assert read_rows(saved("a.png 1\nb.png 2\n"), spaces=True)[0].cells == ["a.png", "1"]
    assert read_rows(saved("a man walks\nhe sits down\n"))[0].cells == ["a man walks"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('file,label\na.png,"wren\nb.png,gull\nc.png,tit\n', "line 2: this is not a row of a table"),
        ("a.png,x;y\nb.png,x;y\n", "Give it a first row of headings"),
        ("file,label\na.png,x\0\n", "line 2: this holds a NUL"),
    ],
)
def test_a_table_that_cannot_be_read_for_certain_is_refused(saved, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(saved(content))
