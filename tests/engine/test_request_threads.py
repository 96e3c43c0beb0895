import pytest

from chunkfs.engine.request_threads import MOST_THREADS, Busy, next_size


@pytest.mark.parametrize(
    ("busy", "is_using_a_server", "size"),
    [
        (Busy("R", 0), False, 1),  # at work
        (Busy("R", 5), False, 1),  # waiting for a processor, on a busy node
        (Busy("S", 0), False, 1),  # waiting for the GIL
        (Busy("D", 0), False, 2),  # waiting for a disk
        (Busy("S", 0), True, 2),  # waiting for a server
        (Busy("S", 2), False, 2),  # stalled
        (Busy("R", 100), False, 2),  # computing for long
    ],
)
def test_a_thread_is_replaced_only_while_it_waits_for_what_another_need_not(busy, is_using_a_server, size):
    assert next_size(1, 1, [busy], True, is_using_a_server) == size
    assert next_size(1, 1, [busy], False, is_using_a_server) == 1


def test_threads_are_soon_there_for_many_stalls_and_rest_afterwards():
    size, ticks = 1, 0
    while size < MOST_THREADS:
        size, ticks = next_size(size, 1, [Busy("S", 0)] * size, True, True), ticks + 1
    assert (size, ticks < 15) == (MOST_THREADS, True)
    for _ in range(50):
        size = next_size(size, 2, [], False, False)
    assert size == 2
