"""Finds the files that a path stands for, and joins their headers: a file, its parts, an index, or a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from pir.base.files import reading
from pir.errors import LoadError, Place
from pir.weights.gguf_header import MAGIC, read_gguf
from pir.weights.mapped import Contents, Entry, WeightsFile, map_file, shown
from pir.weights.safetensors_header import MOST_HEADER_BYTES, is_safetensors, parse_json, read_safetensors

_GGUF, _SAFETENSORS, _INDEX = ".gguf", ".safetensors", ".safetensors.index.json"
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})(?P<suffix>\.\w+)", re.DOTALL)
_USUAL = ("model.safetensors", "model.safetensors.index.json")
"""What `transformers` takes from a folder, in its order."""

_PICKLE = "a pickle can run any code, so pir does not read one; use the model's safetensors files, or convert it"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_OTHER_FORMATS = {
    rb"PK\x03\x04": f"this is a zip archive, as torch.save writes around a pickle: {_PICKLE}",
    rb"\x80[\x02-\x05]": f"this is a pickle: {_PICKLE}",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "this is a web page, not weights: download the file that it shows",
    rb"lmgg|fmgg|tjgg": "this is a GGML file, of the format before GGUF: convert it with llama.cpp",
    rb"\x93NUMPY": "this is a NumPy file: numpy.load reads it",
    rb"\x1f\x8b\x08": "this file is compressed with gzip: unpack it first",
}


def read_checkpoint(path: Path) -> Contents:
    with reading(path):
        is_folder = path.is_dir()
    if is_folder:
        return _read_folder(path)
    file = map_file(path)
    if path.name.endswith(".index.json"):
        return _read_index(path, _parse_index(file))
    contents = _read_file(file)
    if file[: len(MAGIC)] == MAGIC and contents.metadata.get("split.count", 0) not in (0, 1):
        return _read_split(file, contents)
    return contents


def _read_file(file: WeightsFile) -> Contents:
    """Goes by the contents, since caches name their files by a hash."""
    head = file[:256]
    if head.startswith(MAGIC):
        return read_gguf(file)
    if is_safetensors(head):
        return read_safetensors(file)
    for pattern, message in _OTHER_FORMATS.items():
        if re.match(pattern, head):
            raise file.error(message)
    if file.path.suffix == _SAFETENSORS:
        return read_safetensors(file)
    raise file.error(f"this is neither a GGUF nor a safetensors file: it begins with {head[:16]!r}")


def _read_part(path: Path, role: str) -> Contents:
    if not os.path.exists(path):
        raise LoadError(f"{role} is missing", Place(str(path)))
    return _read_file(map_file(path))


def _sibling(path: Path, number: int) -> Path:
    """The part of this number, counted from 1, of the same model as `path`."""
    name = _PART.fullmatch(path.name)
    assert name
    return path.with_name(f"{name['stem']}-{number:05}-of-{name['count']}{name['suffix']}")


def _read_split(file: WeightsFile, given: Contents) -> Contents:
    """A GGUF model in several files. The first has its metadata."""
    count, name = given.metadata["split.count"], _PART.fullmatch(file.path.name)
    if type(count) is not int or count < 0:
        raise file.damaged(f"split.count is {shown(count)}")
    if not name or int(name["count"]) != count or not 1 <= int(name["number"]) <= count:
        raise file.error(
            f"this is one of {count} parts, and the others are found by their names, "
            f"which must be like model-00001-of-{count:05}.gguf"
        )
    parts = []
    total = given.metadata.get("split.tensors.count")
    for index in range(count):
        path = _sibling(file.path, index + 1)
        part = given if path == file.path else _read_part(path, f"part {index + 1} of {count}")
        for key, wanted in {"split.no": index, "split.count": count, "split.tensors.count": total}.items():
            if (found := part.metadata.get(key)) != wanted:
                message = f"this is not part {index + 1} of the model: its {key} is {shown(found)}, not {shown(wanted)}"
                raise LoadError(message, Place(str(path)))
        parts.append(part)
    whole = _joined(parts)
    if total is not None and total != len(whole.entries):
        raise file.error(f"the model should have {shown(total)} tensors, and its parts have {len(whole.entries)}")
    return whole


def _joined(parts: Iterable[Contents]) -> Contents:
    """Of the values that the parts have for one key of the metadata, the first counts."""
    whole = Contents({}, {})
    for part in parts:
        for name, entry in part.entries.items():
            if name in whole.entries:
                raise entry.file.error(f"tensor {shown(name)} is also in {whole.entries[name].file.path.name}")
            whole.entries[name] = entry
        for key, value in part.metadata.items():
            whole.metadata.setdefault(key, value)
    return whole


def _parse_index(file: WeightsFile) -> dict[str, str]:
    """The name of the shard that has each tensor."""
    try:
        index = parse_json(file[:MOST_HEADER_BYTES])
    except ValueError as error:
        raise file.error(f"the index cannot be read as JSON ({error})") from None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict) or not shards or not all(isinstance(shard, str) for shard in shards.values()):
        raise file.error("the index has no 'weight_map' from the names of tensors to those of files")
    for shard in dict.fromkeys(shards.values()):
        as_path = PureWindowsPath(shard)  # it knows both separators
        if as_path.anchor or ".." in as_path.parts or not as_path.parts or not shard.isprintable():
            raise file.error(f"the index names {shown(shard)}, which is not a file in its folder")
    return shards


def _read_index(path: Path, shard_of: dict[str, str]) -> Contents:
    parts = {
        shard: _read_part(path.parent / shard, f"this shard, which {path.name} names,")
        for shard in sorted(set(shard_of.values()))
    }
    for name, shard in shard_of.items():
        if name not in parts[shard].entries:
            raise LoadError(
                f"{path.name} says that tensor {shown(name)} is here, and it is not", Place(str(path.parent / shard))
            )

    def own(shard: str) -> dict[str, Entry]:
        return {name: entry for name, entry in parts[shard].entries.items() if shard_of.get(name, shard) == shard}

    return _joined(Contents(own(shard), part.metadata) for shard, part in parts.items())


def _read_folder(folder: Path) -> Contents:
    with reading(folder):
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    models = _models_among(folder, names)
    if not models:
        raise LoadError(f"this folder has no .gguf or .safetensors file{_hint(folder, names)}", Place(str(folder)))
    if usual := [name for name in _USUAL if name in models]:
        return read_checkpoint(folder / usual[0])
    if len(models) == 1:
        return _read_model(folder / models[0])
    if all(name.endswith(_SAFETENSORS) for name in models):  # pieces of one model, unless they share a name
        parts = [_read_model(folder / name) for name in models]
        if len({name for part in parts for name in part.entries}) == sum(len(part.entries) for part in parts):
            return _joined(parts)
    raise LoadError(f"this folder has several models; give the path of one: {_listed(models)}", Place(str(folder)))


def _models_among(folder: Path, names: Sequence[str]) -> list[str]:
    """One name for each model: that of its index, or of the first of its parts that is there."""
    files = [name for name in names if name.lower().endswith((_GGUF, _SAFETENSORS))]
    indexes = [name for name in names if name.endswith(_INDEX)]
    if not files:
        return indexes
    shards = {index: set(_parse_index(map_file(folder / index)).values()) for index in indexes}
    # A download of one file and all the JSON leaves an index with none of its shards.
    models = [index for index in indexes if any(os.path.lexists(folder / shard) for shard in shards[index])]
    indexed = set().union(*shards.values())
    firsts: dict[Path, str] = {}
    for name in files:
        if name not in indexed:
            firsts.setdefault(_sibling(Path(name), 1) if _PART.fullmatch(name) else Path(name), name)
    return models + list(firsts.values())


def _read_model(path: Path) -> Contents:
    """As `read_checkpoint`, but a numbered shard with no index stands for them all."""
    name = _PART.fullmatch(path.name)
    if not name or name["suffix"] != _SAFETENSORS:
        return read_checkpoint(path)
    count = int(name["count"])
    first = 0 if os.path.exists(_sibling(path, 0)) else 1
    last = count - 1 if first == 0 and not os.path.exists(_sibling(path, count)) else count
    numbers = range(first, max(last, int(name["number"])) + 1)
    return _joined(_read_part(_sibling(path, number), f"shard {number} of {count}") for number in numbers)


def _hint(folder: Path, names: Sequence[str]) -> str:
    if pickles := [name for name in names if name.endswith(_PICKLE_SUFFIXES)]:
        return f", only {_listed(pickles)}: {_PICKLE}"
    for depth in ("*", "snapshots/*"):
        inner = {path.parent for suffix in (_GGUF, _SAFETENSORS) for path in folder.glob(f"{depth}/*{suffix}")}
        if inner:
            return f"; these folders in it do: {_listed(sorted(str(path.relative_to(folder)) for path in inner))}"
    return ""


def _listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
