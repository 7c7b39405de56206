"""One round of four peers against the limit of their links, beside gloo's and hivemind's all-reduce."""

from functools import partial
from statistics import median
from typing import NamedTuple

from benchmarks.crew import Crew, OverdueError
from benchmarks.figures import at_least, seconds, table
from benchmarks.systems.gloo import GlooAllReduce
from benchmarks.systems.hivemind import HivemindAllReduce
from benchmarks.systems.ours import Ours, lockstep
from benchmarks.systems.sockets import connect_all
from benchmarks.workloads import Synthetic

LIMIT = 1500
PEERS = 4
ROUND_PATIENCE = 40.0
SYSTEMS = {"gloo": "gloo", "hivemind": "hivemind", "ours": "collabopt"}


class Case(NamedTuple):
    label: str
    megabytes: int
    rates: tuple
    share_of_limit: float | None
    codec: str = "none"
    round_trip: float = 0.0

    @property
    def uneven(self):
        return len(set(self.rates)) > 1


CASES = [
    Case("100 MB, unshaped", 100, (None,) * 4, None),
    Case("25 MB, 100 Mbit/s", 25, (100,) * 4, 0.90),
    Case("10 MB, 200, 200, 200 and 25 Mbit/s", 10, (200, 200, 200, 25), 0.85),
    Case("50 MB as int8, 50 Mbit/s", 50, (50,) * 4, 0.85, codec="int8"),
    Case("25 MB, 100 Mbit/s, 100 ms round trip", 25, (100,) * 4, 0.80, round_trip=0.1),
]


def probing_rounds(peers):
    """In its first rounds, the coordinator measures one link after another, and shares settle."""
    return peers + 2


def limit(payload_bytes, rates):
    """The least time for an all-reduce, headers aside.

    Every peer sends the whole payload at least once, and all together send it 2(n - 1) times.
    """
    megabits = payload_bytes * 8 / 1e6
    return max(megabits / min(rates), 2 * (len(rates) - 1) * megabits / sum(rates))


def _time_rounds(system, crew, case, warm_up, rounds):
    """The median round, and the CPU-seconds that a peer spends on one."""
    crew.shape(case.rates)
    crew.rounds(warm_up, ROUND_PATIENCE)
    before = sum(worker.cpu_seconds() for worker in crew.workers)
    duration = median(crew.rounds(rounds, ROUND_PATIENCE))
    used = sum(worker.cpu_seconds() for worker in crew.workers) - before
    return {system: duration, f"{system}_cpu": used / rounds / PEERS}


def _measure_case(case, values, warm_up, rounds):
    delay = case.round_trip / 4
    result = {}
    if case.rates[0]:
        result["limit"] = limit(values * (1 if case.codec == "int8" else 4), case.rates)

    with Crew() as crew:
        crew.start(
            Ours, partial(Synthetic, parameters=values), delay=delay, codec=case.codec, **lockstep(PEERS)
        )
        result |= _time_rounds("ours", crew, case, warm_up, rounds)

    if case.codec == "none":
        with Crew() as crew:
            crew.start(GlooAllReduce, values, count=PEERS, delay=delay, peers=PEERS)
            result |= _time_rounds("gloo", crew, case, 1, rounds)

    if case.codec == "none" and not case.uneven:
        with Crew() as crew:
            connect_all(crew, PEERS, values, delay)
            result |= _time_rounds("tcp", crew, case, 1, rounds)

    told = {"hivemind_told": case.rates} if case.uneven else {}
    for name, bandwidths in {"hivemind": None, **told}.items():
        measure_it = partial(_measure_hivemind, name, case, values, rounds, bandwidths)
        try:
            result |= measure_it()
        except OverdueError as error:  # one of its rounds sometimes never ends
            print(f"  hivemind gets a second try: {error}", flush=True)
            result |= measure_it()
    return result


def _measure_hivemind(name, case, values, rounds, bandwidths):
    with Crew() as crew:
        options = {"peers": PEERS, "codec": case.codec, "bandwidths": bandwidths}
        crew.start(HivemindAllReduce, values, count=PEERS, delay=case.round_trip / 4, **options)
        if error := crew.call("codec_error", case.codec)[0]:
            return {"hivemind_error": error}
        return _time_rounds(name, crew, case, 1, rounds)


def measure(quick):
    values_in_megabyte, warm_up, rounds = (50_000, 1, 1) if quick else (250_000, probing_rounds(PEERS), 7)
    return {
        case.label: _measure_case(case, case.megabytes * values_in_megabyte, warm_up, rounds)
        for case in CASES
    }


def render(result):
    rows = []
    for label, row in result.items():
        hivemind = seconds(row["hivemind"]) if "hivemind" in row else f"fails (`{row['hivemind_error']}`)"
        if "hivemind_told" in row:
            hivemind += f" ({seconds(row['hivemind_told'])} if told each link's rate)"
        rows.append(
            [
                label,
                seconds(row.get("limit")),
                seconds(row.get("tcp")),
                seconds(row.get("gloo")),
                hivemind,
                seconds(row["ours"]),
                f"{row['limit'] / row['ours']:.0%}" if "limit" in row else "",
                f"{row['hivemind'] / row['ours']:.2f}" if "hivemind" in row else "",
            ]
        )
    times = table(
        ["Work", "Limit", "Plain TCP", *SYSTEMS.values(), "Share of the limit", "hivemind's time over ours"],
        rows,
    )
    costs = [_cpu_row(case, result[case.label]) for case in CASES if "ours_cpu" in result[case.label]]
    columns = ["A peer's CPU-seconds for each GB averaged", "Plain TCP", *SYSTEMS.values()]
    return f"{times}\n\n{table(columns, costs)}" if costs else times


def _cpu_row(case, row):
    used = (row.get(f"{system}_cpu") for system in ("tcp", *SYSTEMS))
    return [case.label, *("" if each is None else f"{1000 * each / case.megabytes:.1f}" for each in used)]


def targets(result):
    for case in CASES:
        row = result[case.label]
        if case.share_of_limit:
            share = row["limit"] / row["ours"]
            yield at_least(f"{case.label}: share of the limit", share, case.share_of_limit, "{:.1%}")
        if case.round_trip or not case.share_of_limit:
            ratio, goal = row["hivemind"] / row["ours"], 1.0 if case.round_trip else 2.0
            yield at_least(f"{case.label}: hivemind's time over ours", ratio, goal, "{:.2f} times")


def plot(result, axes):
    for offset, (key, name) in enumerate(SYSTEMS.items(), start=-1):
        bars = {place + offset / 4: row[key] for place, row in enumerate(result.values()) if key in row}
        axes.barh(list(bars), list(bars.values()), height=0.25, label=name, color=f"C{1 - offset}")
    limits = {place: row["limit"] for place, row in enumerate(result.values()) if "limit" in row}
    axes.plot(list(limits.values()), list(limits), "k|", markersize=30, label="limit of the links")
    axes.set_yticks(range(len(result)), [label.replace(", ", "\n", 1) for label in result])
    axes.invert_yaxis()
    axes.set(title="One round of four peers", xlabel="seconds")
    axes.legend(loc="upper center", bbox_to_anchor=(0.4, -0.15), ncols=4, frameon=False, markerscale=0.4)
