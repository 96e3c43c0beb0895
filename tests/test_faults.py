"""Lost data is never zeros: each kind of file and folder in each format is removed, emptied and denied in turn.

That happens after a reader has entered the dataset. What it then gets must be the true voxels or an error. The one
exception is a single deleted chunk or shard file, which no reader can tell from one that was never written.
"""

import itertools
import random
import re
from collections import defaultdict

import pytest
from numpy.testing import assert_array_equal

import chunkfs
from support import faults
from support.multilevel import PYRAMIDS, half
from support.readers import attributes_of, read_tree
from support.samples import FORMATS, is_metadata
from support.voxels import noise

ARRAY = noise((24, 8, 8), "uint32")  # three chunks, which WKW and sharded Zarr keep in two files
FAULTS = ("remove", "empty", "deny")
SAMPLES = {name: (format.write, {format.dataset: ARRAY}) for name, format in FORMATS.items()} | {
    name: (write, {f"{group}/s0".lstrip("/"): ARRAY, f"{group}/s1".lstrip("/"): half(ARRAY)})
    for name, (write, group) in PYRAMIDS.items()
}


def true_chunks(source, datasets):
    chunks = {}
    with chunkfs.open(source) as tree:
        for dataset, array in datasets.items():
            assert_array_equal(read_tree(tree, dataset)[tuple(map(slice, array.shape))], array)
            block = attributes_of(tree, dataset)["blockSize"]
            for cell in itertools.product(
                *(range(-(-size // step)) for size, step in zip(array.shape, block, strict=True))
            ):
                path = "/".join([dataset, *map(str, cell)]).lstrip("/")
                chunks[path] = tree.read_bytes(path)
    return chunks


def deletes_one_chunk_file(name, source, target, fault):
    if name in FORMATS and not (FORMATS[name].is_sparse or name.startswith("wkw")):
        return False  # these formats record which chunks exist
    deleted = [target] if fault == "remove" else list(target.iterdir()) if fault == "empty" and target.is_dir() else []
    return len(deleted) == 1 and deleted[0].is_file() and deleted[0] != source and not is_metadata(deleted[0])


def targets_and_faults(folder, rng):
    """Every fault for every path. Three or more paths that differ only in their numbers share the faults out."""
    alike = defaultdict(list)
    for path in sorted(folder.rglob("*")):
        alike[re.sub("[0-9]+", "0", str(path.relative_to(folder)))].append(path)
    for paths in alike.values():
        if len(paths) < len(FAULTS):
            yield from itertools.product(paths, FAULTS)
        else:
            yield from zip(rng.sample(paths, len(paths)), itertools.cycle(FAULTS))


def cases_of(name, folder):
    write, datasets = SAMPLES[name]
    folder.mkdir()
    source = write(folder / "source", ARRAY)
    chunks, rng = true_chunks(source, datasets), random.Random(name)
    for target, fault in targets_and_faults(folder, rng):
        if fault == "empty" and target.is_dir() and len(list(target.iterdir())) == 1:
            continue  # the same as removing what it holds
        yield faults.Case(
            sample=name,
            original=folder,
            source=str(source.relative_to(folder)),
            target=str(target.relative_to(folder)),
            fault=fault,
            datasets=list(datasets),
            chunks=chunks,
            read_first=rng.sample(list(chunks), rng.choice([0, 1])),
            may_be_absent=deletes_one_chunk_file(name, source, target, fault),
        )


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    cases = [case for name in SAMPLES for case in cases_of(name, folder / name)]
    lines = []
    with (
        faults.start("readers", cases, folder / "readers") as readers,
        faults.start("export", cases, folder / "export") as export,
    ):
        for route, process in {"readers": readers, "export": export}.items():
            lines += process.communicate()[0].splitlines()
            assert process.returncode == 0, (folder / route / "log").read_text()[-3000:]
    return lines


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_fault_gives_the_true_voxels_or_an_error(report, name):
    failures = [line for line in report if line.startswith(f"{name}: ")]
    assert not failures, "\n".join(failures)
