import itertools
import threading

from chunkfs.storage.workers import Workers


def test_nested_maps_finish_however_few_threads_there_are():
    workers = Workers(2)

    def leaves(depth):
        return sum(workers.map(leaves, [depth - 1] * 4)) if depth else 1

    assert leaves(4) == 4**4
    workers.close()


def test_calls_overlap_and_only_a_bounded_number_run_ahead():
    workers, together, numbers = Workers(4), threading.Barrier(4, timeout=30), itertools.count()
    results = workers.map(lambda number: (number < 8 and together.wait(), number)[1], numbers)
    assert list(itertools.islice(results, 8)) == list(range(8))
    assert next(numbers) <= 8 + 4
    workers.close()


def test_closing_ends_the_threads_and_later_calls_still_run():
    workers, together = Workers(3), threading.Barrier(3, timeout=30)
    threads = set(workers.map(lambda _: (together.wait(), threading.current_thread())[1], range(3)))
    workers.close()
    for thread in threads - {threading.current_thread()}:
        thread.join(30)
        assert not thread.is_alive()
    assert list(workers.map(str, range(3))) == ["0", "1", "2"]


def test_calls_still_run_in_a_job_that_may_have_no_more_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert list(Workers(3).map(str, range(5))) == list("01234")
