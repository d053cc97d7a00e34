"""Downloads a GPT-2 model, and turns a text file into the tokens that //examples/gpt2 reads.

It prints the model's folder, for --model. It needs the packages in requirements.txt.
"""

import argparse
import os
import struct
import sys
from pathlib import Path

import tokenizers
from huggingface_hub import snapshot_download

MODEL_FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]

# The tokenizer takes many times as much memory as the text that it is given, so a long text is
# given to it in pieces of about this many characters.
PIECE_CHARACTERS = 1 << 20


def user_path(text: str) -> Path:
    """Returns the path with a leading ~ expanded, which a shell does not do after --flag=."""
    return Path(os.path.expanduser(text))


def find_model(name: str) -> Path:
    """Returns `name` if it is a folder, or else downloads that model from the Hugging Face Hub."""
    if (folder := user_path(name)).is_dir():
        return folder
    try:
        return Path(snapshot_download(name, allow_patterns=MODEL_FILES))
    except Exception as error:  # The Hub's client raises many unrelated types.
        sys.exit(f"prepare: {name} is no folder, and cannot be downloaded: {error}")


def read_text(path: Path, encoding: str) -> str:
    """Returns the text of the file, with every kind of line ending as a newline."""
    try:
        text = path.read_text(encoding)
    except (OSError, LookupError) as error:
        sys.exit(f"prepare: cannot read the text: {error}")
    except UnicodeError as error:
        sys.exit(f"prepare: {path}: {error}. Name its encoding, as in --encoding=cp1252 or utf-16.")
    if "\0" in text:
        sys.exit(f"prepare: {path} holds a zero byte. If it is text, try --encoding=utf-16-le.")
    return text.removeprefix("\ufeff")  # A byte order mark.


def split(text: str) -> list[str]:
    """Cuts `text` only at a space between two letters, where GPT-2 always starts a new token."""
    pieces, start = [], 0
    cut = text.find(" ", PIECE_CHARACTERS)
    while cut != -1:
        if text[cut - 1].isalpha() and text[cut + 1 : cut + 2].isalpha():
            pieces.append(text[start:cut])
            start = cut
        cut = text.find(" ", max(cut + 1, start + PIECE_CHARACTERS))
    return [*pieces, text[start:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=user_path, required=True, help="the text file to read")
    parser.add_argument("--tokens", type=user_path, required=True, help="the file to write")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name, or a folder")
    parser.add_argument("--encoding", default="utf-8", help="the text's (default UTF-8)")
    flags = parser.parse_args()
    if not tokenizers.__version__.startswith("0."):
        sys.exit(f"prepare: it needs tokenizers before 1.0, and not {tokenizers.__version__}")
    text = read_text(flags.text, flags.encoding)
    if flags.tokens.exists() and flags.tokens.samefile(flags.text):
        sys.exit(f"prepare: the tokens would overwrite the text, {flags.text}")
    model = find_model(flags.model)
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    except Exception as error:  # The library raises this very type.
        sys.exit(f"prepare: cannot read {model / 'tokenizer.json'}: {error}")
    if (size := tokenizer.get_vocab_size()) > 1 << 16:
        sys.exit(f"prepare: {flags.model} has {size} tokens, and at most 65536 fit in 16 bits")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    try:
        with flags.tokens.open("wb") as output:
            for piece in split(text):
                ids = tokenizer.encode(piece, add_special_tokens=False).ids
                output.write(struct.pack(f"<{len(ids)}H", *ids))
    except OSError as error:
        sys.exit(f"prepare: cannot write the tokens: {error}")
    print(model.resolve())


if __name__ == "__main__":
    main()
