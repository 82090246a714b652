"""Start the kind of worker pool that the options select."""

from contextlib import AbstractContextManager

from rpgrad.parallel.pool import Pool


def open_pool(shared_payload: bytes, worker_count: int, ray: str | None) -> AbstractContextManager[Pool]:
    """Return a pool whose workers each receive `shared_payload` once."""
    # The imports are deferred, since most calls use no workers.
    if ray is not None:
        from rpgrad.parallel.cluster import open_cluster_pool

        return open_cluster_pool(shared_payload, worker_count, ray)
    from rpgrad.parallel.local import open_local_pool

    return open_local_pool(shared_payload, worker_count)
