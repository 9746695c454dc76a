import gzip
import io
import sys

from celltide import progress
from celltide.progress import count_progress, show_progress, track_progress
from streams.sources.formats.lines import read_chunks


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


def draw_frame():
    start = len(sys.stderr.rich_proxied_file.getvalue())
    progress._display.refresh()
    return sys.stderr.rich_proxied_file.getvalue()[start:]


def test_a_terminal_shows_the_amount_done_of_each_active_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", TerminalStream())
    with show_progress("Reading [/bold].csv"), count_progress("Parsing", 2000, "bytes") as set_done_count:
        set_done_count(1500)
        frames = [draw_frame() for _ in track_progress("abc", "Counting", "shards")]
    assert len(frames) == 3
    for done_count, frame in enumerate(frames):
        assert f"{done_count} of 3 shards" in frame and "1,500 of 2,000 bytes" in frame
        assert "Reading [/bold].csv" in frame and "0:00:" in frame


def test_a_compressed_file_shows_its_stored_bytes(monkeypatch, tmp_path):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", TerminalStream())
    size = (path := tmp_path / "cdr.csv.gz").write_bytes(gzip.compress(b"a,b\n" * 1000))
    with show_progress("Ingesting"):
        frames = [draw_frame() for _ in read_chunks(path)]
    assert f"{size} of {size} bytes" in frames[-1]


def test_redirected_streams_hold_only_the_output_of_the_command(capsys):
    with show_progress("Reading"):
        print(*track_progress("abc", "Counting", "shards"))
    assert capsys.readouterr() == ("a b c\n", "")
