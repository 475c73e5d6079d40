"""Small games of our own in ALFWorld's formats."""

import json
import lzma

GOALS = {
    "place": "(inReceptacle ?o ?r) (objectType ?o MugType) (receptacleType ?r ShelfType)",
    "two": "(objectType ?o1 MugType) (receptacleType ?r ShelfType) (inReceptacle ?o1 ?r) (exists (?o2 - object) "
    "(and (not (= ?o1 ?o2)) (objectType ?o2 MugType) (inReceptacle ?o2 ?r)))",
    "light": "(objectType ?ot DeskLampType) (toggleable ?ot) (isToggled ?ot) (receptacleAtLocation ?r ?l) "
    "(atLocation ?a ?l) (inReceptacle ?ot ?r) (objectType ?o MugType) (holds ?a ?o)",
}
for name, facts in {"clean": "cleanable isClean", "heat": "heatable isHot", "cool": "coolable isCool"}.items():
    GOALS[name] = " ".join([*(f"({fact} ?o)" for fact in facts.split()), GOALS["place"]])

# Ids count up, so names count down: Shelf_bar_1 is `shelf 2`. It shares its place with the desk.
RECEPTACLES = {
    "Desk_bar_1": ("Desk", 1),
    "Drawer_bar_1": ("Drawer", 2),
    "Drawer_bar_2": ("Drawer", 3),
    "Fridge_bar_1": ("Fridge", 4),
    "Microwave_bar_1": ("Microwave", 5),
    "Shelf_bar_1": ("Shelf", 1),
    "Shelf_bar_2": ("Shelf", 6),
    "Sink_bar_1_bar_SinkBasin": ("SinkBasin", 7),
}
FOOD = "pickupable cleanable heatable coolable"
OBJECTS = {
    "Apple_bar_1": (f"{FOOD} sliceable", "Fridge_bar_1"),
    "DeskLamp_bar_1": ("toggleable", "Desk_bar_1"),
    "Knife_bar_1": ("pickupable cleanable", "Desk_bar_1"),
    "Mug_bar_1": (f"{FOOD} isReceptacleObject", "Drawer_bar_1"),
    "Mug_bar_2": (f"{FOOD} isReceptacleObject", "Drawer_bar_2"),
    "Pen_bar_1": ("pickupable", "Desk_bar_1", "Shelf_bar_1"),
}


def problem(goal, moved=None):
    facts = ["atLocation agent1 loc_bar_8", "inReceptacleObject Pen_bar_1 Mug_bar_1"]
    for id, (kind, place) in RECEPTACLES.items():
        facts += [f"receptacleType {id} {kind}Type", f"receptacleAtLocation {id} loc_bar_{place}"]
        facts += [
            f"canContain {kind}Type {thing}Type" for thing in ("Apple", "Mug", "Knife", "Pen") if kind != "Fridge"
        ]
        facts += [f"openable {id}"] * (kind in ("Drawer", "Fridge", "Microwave"))
    for id, (properties, *holders) in OBJECTS.items():
        facts += [f"objectType {id} {id.split('_')[0]}Type", *(f"{each} {id}" for each in properties.split())]
        for holder in (moved or {}).get(id, holders):
            facts += [f"inReceptacle {id} {holder}", f"objectAtLocation {id} loc_bar_{RECEPTACLES[holder][1]}"]
    init = "\n".join(f"({fact})" for fact in facts)
    return f"(define (problem p)\n(:init\n{init}\n)\n(:goal (and (exists (?r - receptacle) (and {goal})))))"


def grammar(newer=False, sentence="Your task is to: do it."):
    put, did = ("move {o} to {r}", "move the {o.name} to") if newer else ("put {o} in/on {r}", "put the {o.name} in/on")
    texts = {
        "task": sentence,
        "GotoLocation.feedback": f"You arrive at {{{'r' if newer else 'lend'}.name}}. #examineReceptacle.feedback#",
        "PutObject.feedback": f"You {did} the {{r.name}}.",
    } | ({"help.feedback": "\nCommands"} if newer else {})
    symbols = json.dumps({symbol: [{"rhs": text}] for symbol, text in texts.items()}, indent=4)
    return f'grammar :: """\n{symbols}\n""";\naction PutObject {{\n    template :: "{put}";\n}}'


def write_game(folder, split, id, goal="place", moved=None, **fields):
    path = folder / "json_2.1.1" / split / id / "game.tw-pddl"
    path.parent.mkdir(parents=True)
    game = {"grammar": grammar(), "pddl_problem": problem(GOALS.get(goal, goal), moved), "solvable": True}
    path.write_text(json.dumps(game | fields))
    return path


def write_download(folder, newer=False):
    """Each type of goal once in each split, with a room of its own for each split."""
    for room, split in enumerate(("train", "valid_seen", "valid_unseen"), 1):
        for goal in GOALS:
            write_game(folder, split, f"{goal}-{room}/trial", goal, grammar=grammar(newer))
    return str(folder)


def write_packed(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "grammar.twl2").write_text(grammar())
    (folder / "valid_train.jsonl.xz").write_bytes(lzma.compress(text.encode()))
    return str(folder)
