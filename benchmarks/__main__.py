import argparse
from pathlib import Path

from benchmarks import answers, chart, costs, files, packing, rules, turns
from benchmarks.workload import WORKLOADS

COSTS = (
    packing.eight_unseen,
    rules.rules,
    *turns.TURNS,
    *costs.COSTS,
    *files.FILES,
    *answers.ANSWERS,
)
parser = argparse.ArgumentParser()
names = [workload.name for workload in WORKLOADS] + [cost.__name__ for cost in COSTS]
parser.add_argument("only", nargs="*", metavar="NAME", help=f"any of: {', '.join(names)}")
parser.add_argument("--guard", choices=packing.GUARDS, help="only this one")
parser.add_argument("--chart", type=Path, help="write the packing results here, as SVG")
options = parser.parse_args()
if unknown := set(options.only) - set(names):
    parser.error(f"no benchmark is called {unknown.pop()}")

results: dict[str, dict[str, dict[str, float]]] = {}
for workload in WORKLOADS:
    for guard in packing.guards_for(workload):
        if workload.name in (options.only or names) and options.guard in (None, guard):
            found = results.setdefault(workload.name, {})[guard] = packing.measure(workload, guard)
            builds = f", {found['builds']} fixtures built" if workload.fixture_gib else ""
            print(
                f"{workload.name:<18} {guard:<8} {found['ratio']:.2f} x {workload.lower_bound():.1f}s, "
                f"{found['refused']} refused, {found['failed']} failed{builds}",
                flush=True,
            )
if options.chart:
    options.chart.write_text(chart.draw(results))
for cost in COSTS:
    if cost.__name__ in (options.only or names):
        for name, figure in cost().items():
            print(f"{figure:8.2f}  {name}", flush=True)
