"""Run three textbook methods on two spirals, and save figures in the current directory."""

from toy_problems import spirals

import lowlands as ll

problem = spirals(hidden=20)
methods = [ll.Restarts.textbook(), ll.Islands.textbook(), ll.Annealing.textbook()]
results = ll.run(problem, methods, evaluations=60_000, repeats=8, out="results/lecture")

print(results)
print(ll.Comparison(results).verdicts["two spirals"])
results.plot.convergence().savefig("convergence.pdf")
results.plot.annealing().savefig("annealing.png", dpi=200)
print("The report is in", results.report())
