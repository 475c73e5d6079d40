"""Everything that episodes share, loaded once in a process."""

import threading
from functools import cache
from pathlib import Path

from agentr.envs.builtin.webshop.goals import Goals
from agentr.envs.builtin.webshop.index import SearchIndex
from agentr.envs.builtin.webshop.products import WHERE, find_files, read_products
from agentr.envs.builtin.webshop.reward import PurchaseScorer
from agentr.envs.builtin.webshop.words import load_colours, load_nouns
from agentr.errors import UsageError


class Catalogue:
    def __init__(self, data: Path) -> None:
        product_file, attribute_file = find_files(data)
        colours = load_colours(product_file.parent)
        self.products = read_products(product_file, attribute_file)
        self.goals = Goals(self.products)
        if not self.goals:
            raise UsageError(f"No product in {product_file} has an instruction in {attribute_file.name}. {WHERE}")
        self.index = SearchIndex(self.products)
        self.scorer = PurchaseScorer(load_nouns(), colours)
        self.splits = cache(self.goals.splits)


_loading = threading.Lock()
_loaded = cache(Catalogue)


def load_catalogue(data: Path) -> Catalogue:
    with _loading:
        return _loaded(data.expanduser().resolve())
