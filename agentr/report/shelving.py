"""Put a folder's trees, rows and episodes into the page's catalog. A damaged file is noted, and stops nothing.

Where the trees exceed `--max-megabytes`, the iterations share the room, trees with revisions go first, and a note
counts those left out. Rows and episodes are never left out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from agentr.config import Splice
from agentr.diagnosis.groups import diagnosis_of
from agentr.diagnosis.logs import logged_cases
from agentr.report.blamed import Blamed, blamed_steps, cases_of
from agentr.report.catalog import Catalog
from agentr.report.dialogue import turn_speeches
from agentr.report.episodes import Diagnosed, Tally
from agentr.report.explorer import Marks, Routes, TreeSummary, routes_of, tree_item
from agentr.report.facts import Fates
from agentr.report.items import Facets, better_id, episode_item, finding_item, row_item
from agentr.revise.audit import Solver
from agentr.revise.samples import Preference, Sample
from agentr.search.estimates import Estimates
from agentr.search.tree import Tree
from agentr.seeds import digest
from agentr.store.damage import Damaged
from agentr.store.run import Iteration
from agentr.store.samples import read_preferences, read_samples, read_verdict_texts
from agentr.store.transcripts import read_transcripts
from agentr.store.trees import load_tree
from agentr.trajectory import Start, Trajectory

T = TypeVar("T")
Row = Sample | Preference


class Shelves:
    """`room` is how many bytes the trees may take."""

    def __init__(self, catalog: Catalog, notes: list[str], room: int) -> None:
        self.diagnosed: Diagnosed | None = None
        self._catalog, self._notes, self._room = catalog, notes, room
        self._blamed: list[Blamed] = []
        self._origins: dict[int, Facets] = {}  # of the episodes that came from a tree, by identity

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            self._notes.append(str(damage))

    def _until_damage(self, values: Iterable[T]) -> Iterator[T]:
        try:
            yield from values
        except Damaged as damage:
            self._notes.append(f"{damage} The lines from there on are left out.")

    def _rows(self, iteration: Iteration) -> Iterator[Row]:
        if iteration.samples.exists():
            yield from self._until_damage(read_samples(iteration.samples))
        if iteration.preferences.exists():
            yield from self._until_damage(read_preferences(iteration.preferences))

    def add_iteration(
        self,
        iteration: Iteration,
        facets: Facets,
        fates: Fates,
        *,
        settings: Splice,
        solvers: Mapping[str, Solver | None],
        sharers: int,
    ) -> list[TreeSummary]:
        """Add an iteration's rows and trees. It and the iterations still to come are `sharers` of the room."""

        def add_row(row: Row, tree: Tree | None = None, routes: Routes | None = None) -> tuple[str, str, Routes | None]:
            id = row.id
            fate = fates.of(row, id, iteration.number)
            item = row_item(f"row-{iteration.number}-{id}", row, fate, facets, tree.opening if tree else None)
            item.body["tree"] = tree and _tree_id(iteration, tree)
            in_row = {speech.step for speech in item.body["speeches"] if speech.note == "blamed"}
            absent = [node for node in routes.blamed if node.depth not in in_row] if routes else []
            item.body["blamed"] = [said for node in absent for said in turn_speeches(node.turn, node.depth, "blamed")]
            self._catalog.add(item)
            return item.id, item.facets["kind"] or "", routes

        paths = iteration.tree_paths()
        by_tree: dict[Path, list[Row]] = {path: [] for path in paths}
        for row in self._rows(iteration):
            own = by_tree.get(iteration.tree_path(row.env, row.task)) if paths else None
            if own is None:
                add_row(row)
            else:
                own.append(row)
        summaries, room, smallest = [], self._room // max(1, sharers), 0
        for path in sorted(paths, key=lambda path: not any(map(_is_revised, by_tree[path]))):
            rows, tree, verdicts = by_tree.pop(path), None, {}
            with self.noting_damage():
                tree = load_tree(path)
                verdicts = read_verdict_texts(iteration, path)
            if tree is None:
                for row in rows:
                    add_row(row)
                continue
            placed = [(row, routes_of(row, tree)) for row in rows if isinstance(row, Sample)]
            listed = [add_row(row, tree, routes) for row, routes in placed]
            for pair in (row for row in rows if isinstance(row, Preference)):
                add_row(pair, tree)
            marks = Marks(Estimates(tree), settings, solvers.get(tree.env), verdicts)
            for blamed in blamed_steps(tree, placed, marks.estimates):
                self._blamed.append(blamed)
                self._origins |= {id(each): facets for each in (blamed.episode, blamed.better) if each}
            fits = False
            if room >= smallest:  # a full page is not worth packing for
                item = tree_item(_tree_id(iteration, tree), tree, listed, marks, facets)
                size, fits = self._catalog.add_alone(item, room)
                smallest = min(smallest or size, size)
                room, self._room = room - size * fits, self._room - size * fits
            revisions = sum(map(_is_revised, rows))
            summaries.append(TreeSummary(tree.env, tree.task, len(tree.nodes), tree.best_outcome, revisions, fits))
        return summaries

    def group_blamed_steps(self) -> None:
        if self._blamed:
            diagnosis, episodes = diagnosis_of(cases_of(self._blamed), [each.episode for each in self._blamed])
            self.diagnosed = Diagnosed(replace(diagnosis, replayed=True), episodes)

    def add_transcripts(self, path: Path, prefix: str, facets: Facets, *, has_findings: bool) -> Tally:
        """Add a file's episodes. If it `has_findings` and nothing is grouped yet, it is grouped as logs are."""
        episodes: Iterable[Trajectory] = self._until_damage(read_transcripts(path))
        if has_findings and self.diagnosed is None:
            episodes = list(episodes)
            plain = [each for each in episodes if each.start is Start.PLAIN]
            self.diagnosed = Diagnosed(*diagnosis_of(logged_cases(plain), plain))
        tally, diagnosed = Tally(), self.diagnosed if has_findings else None
        for line, episode in enumerate(episodes, 1):
            tally.add(episode.start, episode.outcome)
            number = diagnosed.claim(episode) if diagnosed else None
            if diagnosed and number is not None:
                item = finding_item(f"{prefix}-{line}", number, diagnosed, facets)
            else:
                item = episode_item(f"{prefix}-{line}", episode, facets)
            if diagnosed and (place := diagnosed.claim_better(episode)) is not None:
                item = replace(item, alias=better_id(place))
            self._catalog.add(item)
        return tally

    def add_other_findings(self) -> None:
        """Add the failed and the better episodes that no file of transcripts held."""
        diagnosed = self.diagnosed
        if diagnosed is None:
            return
        waiting: dict[str, list[int]] = defaultdict(list)  # a task's episodes go together, to share their texts
        for number in diagnosed.unclaimed():
            waiting[diagnosed.diagnosis.findings[number].task].append(number)
        for number in (number for own in waiting.values() for number in own):
            finding = diagnosed.diagnosis.findings[number]
            facets = {} if finding.episode is None else self._facets(diagnosed.episodes[finding.episode])
            self._catalog.add(finding_item(f"finding-{number + 1}", number, diagnosed, facets))
        for place in diagnosed.unclaimed_better():
            episode = diagnosed.episodes[place]
            self._catalog.add(episode_item(better_id(place), episode, self._facets(episode)))

    def _facets(self, episode: Trajectory) -> Facets:
        if id(episode) in self._origins:
            return {**self._origins[id(episode)], "source": "search"}
        return {"source": "diagnosis"}


def _is_revised(row: Row) -> bool:
    return isinstance(row, Sample) and row.kind in ("revision", "correction")


def _tree_id(iteration: Iteration, tree: Tree) -> str:
    return f"tree-{iteration.number}-{digest(tree.env, tree.task)}"
