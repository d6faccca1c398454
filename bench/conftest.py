"""The `compare` fixture, and the table of ratios that ends a run."""

import statistics
from pathlib import Path

import pytest
import torch

from bench import peers as peer_forms
from bench import results
from bench.timing import Contender, give_turns
from bench.workloads import SOURCE

ROWS = []


def pytest_addoption(parser):
    parser.addoption(
        "--results",
        type=Path,
        default=results.FOLDER / "latest.json",
        help="the file for the ratios, hardware and versions",
    )
    parser.addoption(
        "--full",
        action="store_true",
        help="as published: more rounds, torch.compile for the networks, and the slow rows",
    )


def pytest_configure(config):
    peer_forms.compile_networks = config.getoption("--full", False)
    config.addinivalue_line("markers", "full: too slow or too large to run without --full")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full", False):
        pytest.skip("needs --full")


@pytest.fixture
def compare(benchmark, pytestconfig):
    """Time `ours` against each of `peers`, all calls without arguments, in alternating turns.

    Check first that they agree (`timing.assert_agree`). Returns the row, whose "notes" may be set.
    """

    def run(work, workload, ours, peers, *, target=None, notes="", rounds=7, turn=0.08):
        if not pytestconfig.getoption("--full", False) and not torch.cuda.is_available():
            rounds = (rounds - 1) // 2 or 1
        mine = Contender(ours, turn, pause=0.03)
        others = {name: Contender(call, turn, pause=0.03) for name, call in peers.items()}
        calls = iter(range(rounds * mine.calls))

        def before_each_call():
            if next(calls, 1) % mine.calls == 0:
                give_turns(list(others.values()))
                mine.settle()

        benchmark.group = work
        benchmark.pedantic(ours, setup=before_each_call, rounds=rounds * mine.calls)
        if benchmark.disabled:
            return {}
        times = benchmark.stats.stats.data
        turns = [times[start : start + mine.calls] for start in range(0, len(times), mine.calls)]
        row = {
            "work": work,
            "workload": workload,
            "fastcnn": statistics.median(map(statistics.fmean, turns)),
            "peers": {name: peer.seconds for name, peer in others.items()},
            "target": target,
            "notes": notes,
        }
        benchmark.extra_info.update(row)
        ROWS.append(row)
        return row

    return run


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not ROWS:
        return
    path = config.getoption("--results", results.FOLDER / "latest.json")
    results.save(ROWS, path)
    terminalreporter.section(f"ratios to the fastest peer, on {SOURCE}")
    terminalreporter.write_line(results.table(ROWS))
    if not peer_forms.compile_networks and not torch.cuda.is_available():
        terminalreporter.write_line("Add --full for torch.compile as a peer, and for more rounds.")
    terminalreporter.write_line(f"Saved to {path}")
