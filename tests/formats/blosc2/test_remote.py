import gzip

from support.frames import write_b2nd
from support.voxels import noise


def test_finding_a_sparse_chunk_does_not_download_it(tmp_path, faulty, open_tree):
    def stored_compressed(exchange):  # as a bucket does it, so that only a download tells the size
        if exchange.path.endswith(".chunk"):
            data = gzip.compress((tmp_path / exchange.path[1:]).read_bytes(), mtime=0)
            exchange.answer(200, data, {"Content-Encoding": "gzip", "x-goog-stored-content-encoding": "gzip"})

    array = noise((8, 4, 4))
    write_b2nd(tmp_path / "sparse", array, chunk=(4, 4, 4), sparse=True)
    faulty.fault = stored_compressed
    tree = open_tree(f"{faulty.url}/sparse")
    assert tree.listdir("s0/1/0") == ["0"]
    assert faulty.asked_for(".chunk", "HEAD")
    assert not faulty.asked_for(".chunk", "GET")
    assert (tree.array("s0")[...] == array).all()
