"""Assigns trial numbers to runs that were read from trace files."""

from itertools import count, groupby

from mast_ci.results.runs import Run

UNNUMBERED = -1


def assign_trial_numbers(runs: list[Run]) -> list[Run]:
    """Return `runs` in a deterministic order. A run whose number is missing or a duplicate gets the lowest
    free one.
    """
    runs = sorted(runs, key=lambda run: (run.scenario, run.source or ""))
    numbered = []
    for _, group in groupby(runs, key=lambda run: run.scenario):
        used_numbers: set[int] = set()
        unnumbered = []
        for run in group:
            if run.trial == UNNUMBERED or run.trial in used_numbers:
                unnumbered.append(run)
            else:
                used_numbers.add(run.trial)
                numbered.append(run)
        free_numbers = (number for number in count(1) if number not in used_numbers)
        numbered += [run.model_copy(update={"trial": next(free_numbers)}) for run in unnumbered]
    return sorted(numbered, key=lambda run: (run.scenario, run.variant or "", run.trial))
