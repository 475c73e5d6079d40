"""A small invented shop in WebShop's file format: 24 products of four kinds, with 90 goals."""

import json
from itertools import product
from pathlib import Path

MAKERS = ("Alder", "Brook", "Corvid", "Dunlin", "Egret", "Finch")
KINDS = (
    # name, category levels, attributes, options
    (
        "Rain Jacket",
        ("Clothing", "Outdoor", "Coats"),
        ["taped seams", "machine wash"],
        {"Size": ["Small", "Large"], "Color": ["Red", "Navy Blue", "Black/White"]},
    ),
    (
        "Trail Boots",
        ("Clothing", "Outdoor", "Shoes"),
        ["rubber sole", "ankle support"],
        {"Size": ["8", "9", "10", "11"]},
    ),
    (
        "Desk Lamp",
        ("Home", "Lighting"),
        ["warm light", "steel base"],
        {"Color": ["Green", "Silver", "Brown", "Pink"], "Style": None},
    ),
    ("Ginger Tea", ("Grocery", "Drinks"), ["caffeine free", "loose leaf"], {}),
)


def write_catalogue(folder):
    """Write the two files into `folder` and return it. Asins run from B000000000; every third price is a range."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rows, notes = [], {}
    for number, ((kind, levels, attributes, options), maker) in enumerate(product(KINDS, MAKERS)):
        asin, price = f"B{number:09d}", 5.5 + 4 * number
        rows.append(
            {
                "asin": asin,
                "name": f"{maker} {kind}",
                "full_description": f"The {kind.lower()} that {maker} makes for every day.",
                "small_description": [attribute.capitalize() for attribute in attributes],
                "pricing": f"${price:.2f} - ${price + 30:.2f}" if number % 3 == 2 else f"${price:.2f}",
                "product_category": " \u203a ".join(levels),
                "category": levels[0].lower(),
                "query": kind.lower(),
                "customization_options": {
                    name: values and [{"value": value} for value in values] for name, values in options.items()
                }
                or "",
            }
        )
        notes[asin] = {
            "attributes": attributes,
            "instruction": f"Find me {attributes[0]} {kind.lower()} by {maker}",
            "instruction_attributes": attributes[:1],
        }
    (folder / "items_shuffle_small.json").write_text(json.dumps(rows, indent=1))
    (folder / "items_ins_v2_small.json").write_text(json.dumps(notes, indent=1))
    return folder
