"""An audit in plain words, for the page and the terminal alike."""

from agentr.report.figures import Audited, Reference

CLASSES = {
    "refused": "refused",
    "setback": "fell below a sibling",
    "stray": "is on no best path",
    "sound": "held its value",
    "unknown": "too little evidence",
    "useless": "legal but useless",
    "useful": "useful",
}
_LAST_PLACE = 8


def fraction(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / whole:.0%})" if whole else "-"


def references(audit: Audited) -> list[tuple[str, Reference]]:
    named = {"the trees' values": audit.values, "the solver": audit.solver}
    return [(name, reference) for name, reference in named.items() if reference]


def class_table(reference: Reference) -> tuple[list[str], list[list[str]]]:
    """A header and its rows. Columns that would say nothing are left out."""
    classes = reference.classes.values()
    cuts = sum(each.cuts for each in classes)
    columns = {
        "step": [CLASSES.get(name, name) for name in reference.classes],
        "in the trees": [f"{each.steps:,}" for each in classes],
    }
    if any(each.judged for each in classes):
        columns["judge says bad"] = [fraction(each.flagged, each.judged) for each in classes]
    if reference.first_error:
        columns["values say bad"] = [fraction(each.flagged_by_values, each.steps) for each in classes]
    if cuts:
        columns["cuts on it"] = [f"{each.cuts:,} ({each.cuts / cuts:.0%})" for each in classes]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def cut_places(audit: Audited) -> list[tuple[str, int]]:
    """How many cuts fall on each step after the fork. The far ones share a bar."""
    cuts = audit.cuts.from_fork
    near = range(1, min(max(cuts, default=0) + 1, _LAST_PLACE))
    places = [(f"step {place} after the fork", cuts.get(place, 0)) for place in near]
    far = sum(count for place, count in cuts.items() if place >= _LAST_PLACE)
    if far:
        places.append((f"step {_LAST_PLACE} or later", far))
    return places


def findings(audit: Audited) -> list[str]:
    sentences, cuts = [], audit.cuts
    asked = sum(audit.verdicts.values())
    if asked:
        counts = ", ".join(f"{count:,} {label}" for label, count in audit.verdicts.items() if label != "unparsed")
        sentences.append(
            f"Unparsed verdicts: {fraction(audit.verdicts.get('unparsed', 0), asked)}. The rest: {counts}."
        )
        if audit.judge != "actor":
            sentences.append(f"These verdicts are from an earlier splice. The cuts are the {audit.judge} judge's.")
    else:
        sentences.append("No verdicts are stored: no model was asked.")
    sentences += (
        f"The judge agrees with {name} on {reference.agreement:.0%} of {reference.compared:,} parsed verdicts."
        for name, reference in references(audit)
        if reference.agreement is not None
    )
    if not cuts.total:
        return [*sentences, "There are no revisions, and so no cuts."]
    sentences += [
        f"The judge found {fraction(cuts.found, cuts.total)} of the cuts; splice.fallback placed the rest.",
        f"A cut falls on step {cuts.mean_from_start or 0:.1f} on average, {cuts.mean_from_fork or 0:.1f} after the "
        f"fork. On the bad path's last step: {fraction(cuts.on_last_step, cuts.total)}.",
    ]
    if audit.solver and any(audit.solver.first_error.values()):
        places = audit.solver.first_error
        placed = sum(places.values())
        sentences.append(
            f"On the solver's first error after the fork: {fraction(places.get('at', 0), placed)}. Earlier: "
            f"{places.get('before', 0):,}. Later: {places.get('after', 0):,}. On a branch with no error: "
            f"{places.get('none', 0):,}."
        )
    return sentences
