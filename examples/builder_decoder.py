"""A greedy decoder with the builder: weights, a branch in a loop, and a list that grows until the end token comes."""

import numpy as np

import pir

LETTERS = ".abcdefghijklmnopqrstuvwxyz"
END = 0


def decoder(scores: np.ndarray) -> pir.Program:
    """`scores[i, j]` says how well token `j` follows token `i`."""
    b = pir.Builder()
    first, limit = b.input("first", "int64"), b.input("limit", "int64")
    table = b.weight("scores", scores)

    def going(token: pir.Value, tokens: pir.Value) -> pir.Value:
        return token != END

    def step(token: pir.Value, tokens: pir.Value) -> tuple[pir.Value, pir.Value]:
        tokens = b.append(tokens, token)
        return b.if_(b.length(tokens) < limit, lambda: table[token].argmax(), lambda: END), tokens

    _, tokens = b.while_(going, step, (first, b.array("int64", [])))
    return b.build(tokens=b.array_stack(tokens))


def main() -> None:
    scores = np.zeros((len(LETTERS), len(LETTERS)), np.float32)
    word = [LETTERS.index(letter) for letter in "tensor."]
    scores[word[:-1], word[1:]] = 1
    exe = pir.compile(decoder(scores))
    for limit in (3, 100):
        (tokens,) = exe.run({"first": word[0], "limit": limit})
        print("".join(LETTERS[token] for token in tokens))


if __name__ == "__main__":
    main()
