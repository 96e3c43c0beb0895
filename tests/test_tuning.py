import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from chunkfs.tuning import set_patient


@pytest.mark.parametrize(
    ("before", "is_patient", "after"),
    [
        (os.SCHED_OTHER, True, os.SCHED_BATCH),
        (os.SCHED_BATCH, False, os.SCHED_OTHER),
        (os.SCHED_IDLE, True, os.SCHED_IDLE),
        (os.SCHED_IDLE, False, os.SCHED_IDLE),
    ],
)
def test_a_mount_that_was_started_at_idle_priority_stays_there(before, is_patient, after):
    def policy():
        os.sched_setscheduler(0, before, os.sched_param(0))
        set_patient(0, is_patient)
        return os.sched_getscheduler(0)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(policy).result() == after
