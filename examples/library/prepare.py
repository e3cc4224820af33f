"""Writes the loop of ../generate.py as libgenerate.so, for generate.c, and prints the tokens of a prompt.

python prepare.py "The sky is blue because" FOLDER

A program has no strings, so the tokenizer stays outside. vocabulary.bin gets the text of each token, ended by a zero.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from pathlib import Path

import pir

sys.path.append(str(Path(__file__).resolve().parent.parent))
import generate  # noqa: E402


def vocabulary(folder: Path) -> bytes:
    """A token may be a part of a character, so this undoes the two usual ways of spelling bytes."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    is_byte_level = "ByteLevel" in json.dumps(tokenizer["decoder"])
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in visible]
    bytes_by_letter = {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(others)}

    def text(piece: str) -> bytes:
        if is_byte_level and bytes_by_letter.keys() >= set(piece):
            return bytes(bytes_by_letter[letter] for letter in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

    texts = {token: text(piece).replace(b"\0", b"") for piece, token in tokenizer["model"]["vocab"].items()}
    return b"".join(texts.get(token, b"") + b"\0" for token in range(max(texts) + 1))


def prepare(folder: Path, output: Path, ends: list[int]) -> None:
    config = generate.read_config(folder)
    program = generate.generation_program(generate.find_model(folder, config), config, ends)
    suffix = {"darwin": ".dylib", "win32": ".dll"}.get(sys.platform, ".so")
    pir.compile(program).save(output / f"libgenerate{suffix}")
    (output / "vocabulary.bin").write_bytes(vocabulary(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a language model as a library, and print a prompt's tokens.")
    parser.add_argument("prompt")
    parser.add_argument("folder", type=Path, help="it has the model and its tokenizer.json")
    args = parser.parse_args()
    tokenizer = generate.read_tokenizer(args.folder)
    try:
        prepare(args.folder, Path(), generate.end_tokens(generate.read_config(args.folder), tokenizer))
    except (pir.PirError, ValueError) as error:
        sys.exit(str(error))
    print(*tokenizer.encode(args.prompt).ids)


if __name__ == "__main__":
    main()
