"""The benchmarks' results as Markdown tables and as a chart."""

from typing import Any, NamedTuple

Results = dict[str, dict[str, Any]]

_FLOORS = {
    "bare server": "bare daemon with server",
    "bare daemon": "bare daemon",
    "get": "GET",
    "fsync": "fsync",
}


class Row(NamedTuple):
    what: str
    unit: str
    default: float
    nvidia: float
    without_preflight: float | None = None
    floor: str = ""


def rows(results: Results) -> list[Row]:
    """NVIDIA's figures were measured once, as docs/performance.md describes."""
    off, on = results["real"], results["simulated"]
    fsync = f"fsync {off['fsync']:.1f}"
    get = f"GET {off['get']:.1f} + {fsync}"
    daemon = f"bare daemon {off['bare daemon']:.1f} + {get}"

    def ratio(what: str, key: str, nvidia: float) -> Row:
        default, without = (each[f"{key} mps"] / each[f"{key} none"] for each in (on, off))
        floor = f"no claim {off[f'{key} none']:.0f}, whole GPU {off[f'{key} whole']:.0f}"
        return Row(what, "x", default, nvidia, without, floor)

    return [
        Row("prepare, MPS claim", " ms", on["prepare mps"], 4640, off["prepare mps"], daemon),
        Row("prepare, whole GPU", " ms", off["prepare whole"], 8, floor=get),
        Row("unprepare, MPS claim", " ms", on["unprepare mps"], 91, off["unprepare mps"], fsync),
        Row("unprepare, whole GPU", " ms", off["unprepare whole"], 26, floor=fsync),
        ratio("MPS pod to Ready, over no claim", "ready", 3.5),
        ratio("eight MPS pods, over no claim", "burst", 34),
        Row("plugin and its helpers, PSS", " MiB", off["PSS MiB"], 60),
        Row("per MPS claim, PSS", " MiB", off["claim MiB"], 12),
    ]


def sections(results: Results) -> dict[str, str]:
    """Markdown for each part that has results, by the name of its place in the page."""
    found = {"calls": _calls(results)} if {"real", "simulated"} <= results.keys() else {}
    if found and "scale" in results:
        found = {"summary": _summary(results)} | found
    parts = {"scale": _scale, "budgets": _budgets, "mig": _mig}
    parts |= {"soak": _soak, "top": _top, "burst": _burst}
    for name, paragraphs in parts.items():
        if name in results:
            found[name] = paragraphs(results[name])
    return {name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in found.items()}


def _summary(results: Results) -> list[str]:
    """Each floor is from the run of the figure beside it."""
    on, off, scale = results["simulated"], results["real"], results["scale"]

    def prepare(what: str, run: dict[str, Any], kind: str, *program: str) -> list[str]:
        took, parts = (
            run[f"prepare {kind}"],
            {name: run[name] for name in (*program, "get", "fsync")},
        )
        floor = " + ".join(f"{_FLOORS[name]} {each:.1f}" for name, each in parts.items())
        return [what, f"{took:.1f} ms", floor, f"{took / sum(parts.values()):.2f}x"]

    first, last, full = scale["first prepare ms"], scale["last prepare ms"], scale["steps"][-1]
    lines = [
        prepare("MPS prepare, default (preflight on)", on, "mps", "bare server"),
        prepare("the same, over a floor without a server", on, "mps", "bare daemon"),
        prepare("MPS prepare, preflight off", off, "mps", "bare daemon"),
        prepare("Whole-GPU prepare", off, "whole"),
        [
            "Last of 384 prepares",
            f"{last:.1f} ms",
            f"the first {first:.1f}",
            f"{last / first:.2f}x",
        ],
        *(
            [what, f"{off[key]:.0f}{unit}; {full[key]:.0f}{unit} with 384 claims", "", ""]
            for what, key, unit in (
                ("Threads of the plugin and its helpers", "threads", ""),
                ("PSS of the plugin and its helpers", "PSS MiB", " MiB"),
            )
        ),
        ["A frozen daemon among 384 is noticed", f"{scale['frozen seconds']:.0f} s", "", ""],
        ["Idle CPU with 384 daemons", f"{scale['idle CPU percent']:.1f}% of a core", "", ""],
    ]
    return [_table(["Figure", "Result", "Floor (ms)", "Over the floor"], lines)]


def _calls(results: Results) -> list[str]:
    real = results["real"]
    return [
        _table(
            ["Median", "dra-driver", "Preflight off", "NVIDIA's driver", "Floor (ms)"],
            [
                [
                    row.what,
                    *(
                        _figure(n, row.unit)
                        for n in (row.default, row.without_preflight, row.nvidia)
                    ),
                    row.floor,
                ]
                for row in rows(results)
            ],
        ),
        f"API requests per claim: {_counts(real['requests per claim'])}. "
        f"While idle, other than watches: {_counts(real['idle requests'])}.",
    ]


def _scale(scale: dict[str, Any]) -> list[str]:
    return [
        "**Filling a node.**",
        _table(list(scale["steps"][0]), [_cells(step) for step in scale["steps"]]),
    ]


def _budgets(run: dict[str, Any]) -> list[str]:
    return [
        f"**From overuse to relief, by eviction**, among {run['claims']} claims with "
        f"{run['processes']} processes. While idle, the plugin and its helpers then take "
        f"{run['idle']['Enforce']:.1f}% of a core in `Enforce`, and {run['idle']['Report']:.1f}% "
        "in `Report`.",
        _table(list(run["relief"][0]), [_cells(each) for each in run["relief"]]),
    ]


def _mig(run: dict[str, Any]) -> list[str]:
    return [
        f"**MIG devices on demand.** Claims that fit on one H100 together can arrive in "
        f"{run['orders']} orders.",
        *(_table(list(run[key][0]), list(map(_cells, run[key]))) for key in ("offers", "calls")),
    ]


def _soak(soak: dict[str, Any]) -> list[str]:
    return [
        f"**Soak.** {_counts(soak['counts'])}. No answer was wrong.",
        _table(
            ["Last fifth", *soak["before"]],
            [[when, *_cells(soak[when])] for when in ("before", "after")],
        ),
    ]


def _top(top: dict[str, Any]) -> list[str]:
    return [
        f"**`kubectl gpu top`** with {top['nodes']:,} nodes, {top['devices']:,} devices and "
        f"{top['claims']:,} claims. The lists have these many pages: {_counts(top['pages'])}.",
        _table(list(top["runs"][0]), [_cells(each) for each in top["runs"]]),
    ]


def _burst(burst: dict[str, Any]) -> list[str]:
    """Only a run in which every check passed leaves results."""
    rounds = burst["rounds"]
    return [
        f"**Burst.** {len(rounds)} rounds of {burst['pods']} mixed pods at once, on "
        f"{burst['cores']} cores: no liveness kill, no double booking, nothing left behind.",
        _table(list(rounds[0]), [_cells(each) for each in rounds]),
    ]


def chart(results: Results) -> str:
    """An SVG with a pair of bars for each row, each pair on a scale of its own."""
    shapes = []
    for number, row in enumerate(rows(results)):
        top = 40 + 44 * number
        shapes.append(f'<text x="230" y="{top + 19}" text-anchor="end">{row.what}</text>')
        for y, value, colour in ((top, row.default, "#1a73e8"), (top + 16, row.nvidia, "#9aa0a6")):
            width = max(380 * value / max(row.nvidia, row.default), 1)
            shapes.append(
                f'<rect x="240" y="{y}" width="{width:.0f}" height="14" fill="{colour}"/>'
            )
            shapes.append(
                f'<text x="{246 + width:.0f}" y="{y + 12}">{_figure(value, row.unit)}</text>'
            )
    return "\n".join(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" width="700" height="400" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="700" height="400" fill="white"/>',
            '<text x="240" y="24" fill="#1a73e8">dra-driver</text>',
            '<text x="360" y="24" fill="#5f6368">NVIDIA\'s driver</text>',
            '<text x="520" y="24">shorter is better</text>',
            *shapes,
            "</svg>\n",
        ]
    )


def _figure(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    return (f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:#.3g}") + unit


def _counts(counts: dict[str, float]) -> str:
    return ", ".join(f"{count:g} {what}" for what, count in sorted(counts.items())) or "none"


def _cells(figures: dict[str, float | str]) -> list[str]:
    return [each if isinstance(each, str) else f"{round(each, 1):g}" for each in figures.values()]


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])
