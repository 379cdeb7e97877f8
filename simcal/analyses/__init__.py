"""Work made of several runs: sensitivities, stresses, explain, what-if and comparisons."""
