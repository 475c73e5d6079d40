"""Reading the user's WebShop files."""

import logging
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentr.envs.options import as_list
from agentr.errors import UsageError
from agentr.files import read_json
from agentr.seeds import rng_for

log = logging.getLogger(__name__)

WHERE = (
    "Download items_shuffle_1000.json and items_ins_v2_1000.json from https://github.com/WooooDyy/AgentGym "
    "(agentenv-webshop/webshop/data/) into one folder, and pass --set envs.webshop.data=FOLDER."
)
MAX_FILE_BYTES = 8 * 2**30
_PRODUCTS, _ATTRIBUTES = "items_shuffle", "items_ins_v2"
_LONGEST_ASIN = 10
_UNKNOWN_PRICE = 100.0


@dataclass(frozen=True, slots=True)
class Product:
    asin: str
    title: str
    description: str
    bullets: tuple[str, ...]
    options: dict[str, tuple[str, ...]]
    price: float
    price_tag: str
    query: str
    categories: tuple[str, ...]
    attributes: tuple[str, ...]
    instruction: str  # empty where the product has no goals
    wanted_attributes: tuple[str, ...]


def files_named(folder: Path, stem: str) -> list[Path]:
    """The files `stem*.json`, in any letter case."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"Cannot read the folder {folder}: {error.strerror}. {WHERE}") from error
    return [path for path in paths if path.name.lower().startswith(stem) and path.suffix.lower() == ".json"]


def find_files(data: Path) -> tuple[Path, Path]:
    """The product file and the attribute file. `data` is their folder, or the product file itself."""
    if data.is_file():
        folder, products = data.parent, [data]
    else:
        folder, products = data, files_named(data, _PRODUCTS)
    attributes = files_named(folder, _ATTRIBUTES)
    for stem, found in ((_PRODUCTS, products), (_ATTRIBUTES, attributes)):
        if not found:
            raise UsageError(f"{folder} has no {stem}*.json. {WHERE}")
    if len(products) > 1:
        raise UsageError(
            f"{folder} has several product files ({', '.join(path.name for path in products)}). "
            f"Name one: --set envs.webshop.data={products[-1]}"
        )
    twin = products[0].name.lower().replace(_PRODUCTS, _ATTRIBUTES)
    attributes = [path for path in attributes if path.name.lower() == twin] or attributes
    if len(attributes) > 1:
        raise UsageError(f"{folder} has several {_ATTRIBUTES}*.json files. Rename the right one to {twin}.")
    return products[0], attributes[0]


def read_products(product_file: Path, attribute_file: Path) -> list[Product]:
    rows, notes = read_json(product_file, MAX_FILE_BYTES), read_json(attribute_file, MAX_FILE_BYTES)
    if not isinstance(rows, list):
        raise UsageError(f"{product_file} must hold a list of products. {WHERE}")
    if not isinstance(notes, dict):
        raise UsageError(f"{attribute_file} must hold an object with an entry for each asin. {WHERE}")
    products: dict[str, Product] = {}
    skipped: Counter[str] = Counter()
    for number, row in enumerate(rows, 1):
        try:
            asin = _text(_object(row, "a product"), "asin", required=True)
            if asin in ("", "nan") or len(asin) > _LONGEST_ASIN:
                skipped["with an invalid asin"] += 1
            elif asin in products:
                skipped["with a repeated asin"] += 1
            else:
                products[asin] = _product(asin, row, _object(notes.get(asin), f"its entry in {attribute_file.name}"))
        except ValueError as error:
            raise UsageError(f"{product_file}, product {number}: {error}. Correct or remove it.") from error
    for reason, count in skipped.items():
        log.warning("%s: skipped %d of %d products %s.", product_file.name, count, len(rows), reason)
    return list(products.values())


def _product(asin: str, row: dict[str, Any], note: dict[str, Any]) -> Product:
    prices = _prices(_text(row, "pricing"))
    return Product(
        asin=asin,
        title=_text(row, "name", required=True),
        description=_text(row, "full_description"),
        bullets=_texts(row, "small_description"),
        options=_options(_object(row.get("customization_options"), "customization_options")),
        price=rng_for("webshop price", asin).uniform(*prices) if len(prices) == 2 else prices[0],
        price_tag=" to ".join(f"${price}" for price in prices),
        query=_text(row, "query").lower().strip(),
        categories=tuple(level.strip() for level in _text(row, "product_category").split("\u203a")),
        attributes=_texts(note, "attributes") if "attributes" in note else ("DUMMY_ATTR",),
        instruction=_text(note, "instruction"),
        wanted_attributes=_texts(note, "instruction_attributes"),
    )


def _prices(pricing: str) -> list[float]:
    if not pricing.strip():
        return [_UNKNOWN_PRICE]
    try:
        prices = [float(re.sub(r"[^\d.]", "", amount)) for amount in pricing.split("$")[1:3]]
    except ValueError:
        prices = []
    if not prices:
        raise ValueError(f"pricing must look like $7.99 or $7.99 - $12.99, not {pricing[:40]!r}")
    return prices


def _options(listed: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    options = {}
    for name, choices in listed.items():
        if isinstance(choices, list):
            values = (_text(_object(choice, "an option's choice"), "value", required=True) for choice in choices)
            options[name.lower()] = tuple(value.strip().replace("/", " | ").lower() for value in values)
        elif choices is not None:
            raise ValueError(f"the option {name[:40]!r} must be a list or null")
    return options


def _object(value: Any, what: str) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise ValueError(f"{what} must be an object")
    return value or {}


def _text(row: dict[str, Any], key: str, *, required: bool = False) -> str:
    value = row.get(key)
    if isinstance(value, str) or (value is None and not required):
        return value or ""
    if value is None:
        raise ValueError(f"{key} is missing")
    raise ValueError(f"{key} must be a string")


def _texts(row: dict[str, Any], key: str) -> tuple[str, ...]:
    values = as_list(row.get(key) or [])
    if not all(isinstance(each, str) for each in values):
        raise ValueError(f"{key} must be a string or a list of strings")
    return tuple(values)
