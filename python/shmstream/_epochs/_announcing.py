"""What the log says when a pass begins."""

from shmstream._cluster import _cpus
from shmstream._epochs._active_pass import ActivePass
from shmstream._util import _logging
from shmstream._util._progress import size


def announce(active: ActivePass, workers: int) -> None:
    if not _logging.is_informing():
        return
    at, selected = active.start.position, active.order.selected
    ranks, batch_size, tail, _ = active.order.layout
    sources = ", ".join(map(str, selected.shards.locations[:3])) + ", ..." * (len(at.counts) > 3)
    order = f"shuffled with seed {at.seed}" if at.is_shuffled else "not shuffled"
    length = "an endless epoch" if active.order.settings.is_endless else at.earlier + at.length
    _logging.inform(
        f"a pass over {sources} starts in epoch {at.epoch}, at sample {at.sample_in_epoch} of "
        f"{length}: {order}, in batches of {batch_size}, with tail={tail!r}"
    )
    threads = sum(active.threads(number, workers or 1) for number in range(workers or 1))
    cpus = _cpus.find_share(ranks.local_ranks, ranks.everyone).evidence
    limits = {"shm_limit": selected.shards.shm_limit, "cache_limit": selected.shards.cache_limit}
    stated = "".join(f", {n}={size(limit)}" for n, limit in limits.items() if limit is not None)
    _logging.inform(
        f"this is rank {ranks.rank} of {ranks.world_size} ({ranks.evidence}), with "
        f"threads={threads} ({'as chosen' if ranks.threads else cpus}), "
        f"num_workers={workers}{stated}"
    )
