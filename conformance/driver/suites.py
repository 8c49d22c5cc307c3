"""Every suite, and the paths it runs on."""

from functools import partial

from . import applications, fabtests, mpi4py_suite, rust_tests
from .model import Route, Suite

SHM_AND_UDP = (Route.SHM, Route.UDP)
WITH_VERBS = (*SHM_AND_UDP, Route.VERBS)
WITH_LOSS = (*SHM_AND_UDP, Route.LOSSY)


def from_fabtests(
    name: str, routes: tuple[Route, ...], *arrays: str, variable: str = fabtests.CURRENT
) -> Suite:
    return Suite(name, routes, partial(fabtests.entries, variable, arrays), variable)


RUST_SUITES = (
    Suite("checker", WITH_LOSS, partial(rust_tests.entries, "checker|threads")),
    Suite("recipes", SHM_AND_UDP, partial(rust_tests.entries, "recipe")),
    Suite("alltoallw", SHM_AND_UDP, partial(rust_tests.entries, "alltoallw")),
    Suite("imb", SHM_AND_UDP, partial(rust_tests.entries, "imb_")),
    Suite("osu", (Route.SHM,), partial(rust_tests.entries, "osu_")),
)

SUITES = {
    suite.name: suite
    for suite in (
        from_fabtests("unit", WITH_VERBS, "unit", "neg_unit"),
        from_fabtests("functional", WITH_VERBS, "functional"),
        from_fabtests("short", WITH_VERBS, "short"),
        from_fabtests("standard", WITH_VERBS, "standard"),
        from_fabtests("threaded", SHM_AND_UDP, "threaded"),
        from_fabtests("multinode", SHM_AND_UDP, "multinode"),
        Suite("ubertest", WITH_VERBS, fabtests.ubertest_entries, fabtests.CURRENT),
        from_fabtests(
            "quick-1.17", SHM_AND_UDP, "unit", "neg_unit", "functional", "short", variable=fabtests.OLD
        ),
        Suite("cuda", SHM_AND_UDP, fabtests.cuda_entries, fabtests.CURRENT, needs_a_gpu=True),
        *RUST_SUITES,
        Suite("mpi4py", (Route.SHM,), mpi4py_suite.entries),
        Suite("applications", WITH_LOSS, applications.entries),
    )
}
