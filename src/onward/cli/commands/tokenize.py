from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option


class Split(StrEnum):
    file = "file"
    paragraph = "paragraph"
    line = "line"


def tokenize(
    inputs: Annotated[
        list[str], typer.Argument(help="Text or JSON Lines, also as .gz: files, folders or globs.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")],
    tokenizer: Annotated[
        str, Option(metavar="NAME", help="A Hugging Face tokenizer's name or folder.")
    ],
    field: Annotated[str, Option(help="Which field of a JSON line holds the text.")] = "text",
    split: Annotated[Split, Option(help="What a document is in a text file.")] = Split.file,
    end_token: Annotated[
        int | None, Option(min=0, help="The id after each document, if not the tokenizer's own.")
    ] = None,
    shard_tokens: Annotated[int, Option(min=1, help="About how many tokens a file has.")] = 2**28,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace token files that were written there before.")
    ] = False,
) -> None:
    """Turn text or JSON Lines into token files for training.

    Example: onward tokenize corpus/*.jsonl.gz --tokenizer openai-community/gpt2 -o tokens/web
    """
    from rich.console import Console

    from onward.data import write_tokens

    with Console(stderr=True).status("Tokenizing") as status:
        written = write_tokens(
            inputs,
            output,
            tokenizer,
            field=field,
            split=split.value,
            end_token=end_token,
            shard_tokens=shard_tokens,
            overwrite=overwrite,
            on_progress=lambda tokens: status.update(f"{tokens:,} tokens so far"),
        )
    print(
        f"Wrote {output}: {written.tokens:,} tokens as {written.dtype}; "
        f"documents: {written.documents:,}, shards: {written.shards:,}, "
        f"end token: {written.end_token}."
    )
