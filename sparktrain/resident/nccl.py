"""Whether tasks exchange through NCCL, and doing without it once it has failed."""

from sparktrain.core.log import log
from sparktrain.resident.worker_group import ExchangeBroken, TaskLost, TaskStalled, WorkerGroup


class NcclChoice:
    def __init__(self, transport: str) -> None:
        self._transport = transport
        self._is_in_use = False
        self._has_failed = False
        self._logged_backend = ""

    def join(self, group: WorkerGroup, is_beside_another: bool) -> None:
        """New tasks load in a group of their own, while that of the others may go on."""
        group.describe()
        gpus = [task.gpu for task in group.tasks]
        transport = self._transport
        obstacle = "it failed" if self._has_failed else _obstacle(group, transport)
        other = "TLS" if transport == "tls" else "gloo"
        is_choice = len(gpus) > 1 and any(gpus)
        uses_nccl = is_choice and not obstacle
        self._is_in_use = uses_nccl or (self._is_in_use and is_beside_another)
        backend = f"{other}, and not NCCL, because {obstacle}" if obstacle else "NCCL"
        if is_choice and backend != self._logged_backend:
            self._logged_backend = backend
            log.info("the workers exchange through %s", backend)
        group.join(uses_nccl)

    def give_up(self, error: Exception, is_persistent: bool) -> bool:
        """After a failure: whether NCCL may be to blame. If so, later groups do without it.

        NCCL's own thread ends its process after an error, which looks like any other lost task.
        So such a loss is blamed on it if it `is_persistent`.
        """
        is_crash = isinstance(error, TaskLost) and not isinstance(error, TaskStalled)
        is_suspect = isinstance(error, ExchangeBroken) or (is_crash and is_persistent)
        if not (self._is_in_use and is_suspect):
            return False
        self._is_in_use = False
        self._has_failed = True
        log.warning(
            "the exchange through NCCL failed, so the workers go on without it, which is slower: "
            "%s. The usual causes are a small /dev/shm (raise it, or set NCCL_SHM_DISABLE=1) and "
            "the wrong interface (set NCCL_SOCKET_IFNAME). NCCL_DEBUG=WARN tells more.",
            error,
        )
        return True


def _obstacle(group: WorkerGroup, transport: str) -> str:
    gpus = [task.gpu for task in group.tasks]
    if transport == "gloo":
        return "transport='gloo'"
    if None in gpus:
        return "a task has no GPU, or its torch has no NCCL"
    if transport == "tls" and len(set(group.hosts())) > 1:
        return "it would cross the network in clear, which only Cluster(transport='nccl') allows"
    return "tasks share a GPU" if len(set(gpus)) < len(gpus) else ""
