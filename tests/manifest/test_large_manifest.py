"""Past a size, rows are appended rather than sorted in."""

import json
import signal

import jitkern
from jitkern._manifest import format as _manifest
from jitkern._manifest.file import ManifestFile
from jitkern._manifest.format import Source, read_manifest
from tests.support.processes import finish, start_python

RECORD = """
import os
from jitkern._manifest.recording import record
for number in {}:
    record("declared", {{"op": "k", "values": {{"N": number, "PADDING": "x" * 200}}}})
"""


def numbers(path):
    return sorted(row["values"]["N"] for row in read_manifest(path).rows["declared"])


def test_racing_processes_lose_no_row_and_leave_it_sorted(tmp_path):
    path = tmp_path / "kernels.json"
    spans = ["range(600)", "range(300, 900)", "reversed(range(900))", "range(0, 1200, 2)"]
    for worker in [start_python(RECORD.format(span), JITKERN_RECORD=path) for span in spans]:
        assert finish(worker).stderr == ""
    assert numbers(path) == [*range(900), *range(900, 1200, 2)]
    assert path.read_bytes() == read_manifest(path).encode()


def test_a_killed_process_loses_no_row(tmp_path):
    path, code = tmp_path / "kernels.json", RECORD.format("range(500)") + "os.kill(os.getpid(), 9)"
    finish(start_python(code, JITKERN_RECORD=path), -signal.SIGKILL)
    assert "recent" in json.loads(path.read_text())
    assert numbers(path) == list(range(500))


def test_each_writer_reads_only_what_the_other_added(tmp_path, monkeypatch):
    path, reads, read = tmp_path / "kernels.json", [], read_manifest
    monkeypatch.setattr(_manifest, "read_manifest", lambda path: reads.append(path) or read(path))
    writers = ManifestFile(path), ManifestFile(path)
    for number in range(300):
        source = Source("m.k.py", f"# {number:2000}", None)
        row = {"op": "k", "args": {}, "constants": {}, "options": {}, "sources": [source.name]}
        writers[number % 2].add([("triton", row, [source])], lock_timeout=1)
    assert len(reads) < 30
    assert len(read(path).rows["triton"]) == len(read(path).sources) == 300


def test_a_new_row_raises_an_older_files_format(tmp_path):
    path = tmp_path / "kernels.json"
    finish(start_python(RECORD.format("range(500)") + "os._exit(0)", JITKERN_RECORD=path))
    path.write_text(path.read_text().replace('manifest": 3', 'manifest": 1'))
    source = Source("k.cu", "", None)
    row = {"op": "k", "cupy": "14.2.0", "flags": [], "sources": [source.name]}
    ManifestFile(path).add([("cupy", row, [source])], lock_timeout=1)
    assert json.loads(path.read_text())["jitkern_manifest"] == 3
    assert numbers(path) == list(range(500)) and read_manifest(path).rows["cupy"] == [row]


def test_the_unrecorded_rows_of_format_1_still_open_and_fail_a_check(tmp_path):
    reason = "it is given straight to triton.compile, as by torch.compile"
    document = {"jitkern_manifest": 1, "unrecorded": [{"op": "triton_poi_0", "reason": reason}]}
    (path := tmp_path / "kernels.json").write_text(json.dumps(document))
    assert json.loads(read_manifest(path).encode()) == document | {"jitkern_manifest": 3}
    [problem] = jitkern.warm(90, manifest=path, check=True).problems
    assert problem == f"triton_poi_0 could not be recorded: {reason}"
