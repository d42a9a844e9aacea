"""Calls an exported program as its description says, with nothing of ours."""

import json

import torch


def load(path):
    extras = {"inputs.json": ""}
    program = torch.export.load(path, extra_files=extras)
    return program, json.loads(extras["inputs.json"])["inputs"]


def is_number(cell):
    return cell.replace(".", "").lstrip("-").isdigit()


def tensors(inputs, header, rows):
    rows, made = [dict(zip(header, row, strict=True)) for row in rows], {}
    numeric = inputs.get("numbers", {"columns": []})["columns"]
    if numeric:
        cells = [
            [float(row[c]) if is_number(row[c]) else torch.nan for c in numeric] for row in rows
        ]
        made["numbers"] = torch.tensor(cells, dtype=torch.float64)
    if "ids" in inputs:
        cells = [[[row[column]] for column in inputs["ids"]["columns"]] for row in rows]
        made["ids"] = padded(cells)[:, :, 0]
    if "lists" in inputs:
        columns = inputs["lists"]["columns"]
        made["lists"] = padded(
            [[[*filter(None, row[c].split("|"))] for c in columns] for row in rows]
        )
    return made


def padded(cells):
    lists = [items for row in cells for items in row]
    longest = max((len(_encoded(item)) for items in lists for item in items), default=0)
    result = torch.zeros(len(lists), max(map(len, lists)), longest, dtype=torch.uint8)
    for place, items in zip(result, lists, strict=True):
        for target, item in zip(place, items, strict=False):
            target[: len(_encoded(item))] = torch.tensor(list(_encoded(item)))
    return result.unflatten(0, (len(cells), -1))


def _encoded(text):
    return text.encode(errors="surrogateescape")
