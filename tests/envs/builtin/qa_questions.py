"""Invented two-hop questions, in the layouts of HotpotQA and MuSiQue."""

import json

NAMES = ["Ada Brill", "Bo Carrow", "Cy Dunmore", "Di Elwes", "Ed Farrar", "Flo Gannet", "Gus Hythe", "Hal Inskip"]
TOWNS = ["Arlow", "Brinsop", "Culver", "Dornay", "Eskby", "Fenwold", "Garsby", "Holt"]
RIVERS = ["Wend", "Yarrel", "Zenn", "Quill", "Rother", "Sarn", "Tave", "Usker"]


def hotpot(n):
    name, town, river = NAMES[n], TOWNS[n], RIVERS[n]
    return {
        "_id": f"q{n}",
        "question": f"Which river runs by the birthplace of {name}?",
        "answer": river,
        "supporting_facts": [[town, 1], [name, 0]],
        "context": [
            [name, [f"{name} was a painter born in {town}."]],
            [town, [f"{town} is a town.", f" It lies on the {river}."]],
        ],
    }


def as_on_the_hub(row):
    def columns(pairs, second):
        return {"title": [pair[0] for pair in pairs], second: [pair[1] for pair in pairs]}

    return {
        "id": row["_id"],
        "question": row["question"],
        "answer": row["answer"],
        "supporting_facts": columns(row["supporting_facts"], "sent_id"),
        "context": columns(row["context"], "sentences"),
    }


def musique(n):
    row = hotpot(n)
    return {
        "id": row["_id"],
        "question": row["question"],
        "answer": row["answer"],
        "answer_aliases": [f"River {row['answer']}"],
        "answerable": True,
        "paragraphs": [
            {"idx": idx, "title": title, "paragraph_text": "".join(sentences), "is_supporting": True}
            for idx, (title, sentences) in enumerate(row["context"])
        ],
        "question_decomposition": [
            {"question": f"{NAMES[n]} >> birthplace", "answer": TOWNS[n], "paragraph_support_idx": 0},
            {"question": "Which river runs by #1 ?", "answer": RIVERS[n], "paragraph_support_idx": 1},
        ],
    }


def write_questions(folder, make=hotpot):
    folder = folder / "questions"
    folder.mkdir(exist_ok=True)
    (folder / "train.json").write_text(json.dumps([make(n) for n in range(6)]))
    (folder / "dev.jsonl").write_text("".join(json.dumps(make(n)) + "\n" for n in (6, 7)))
    return folder
