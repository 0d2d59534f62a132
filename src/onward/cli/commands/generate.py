from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from onward.cli.commands.export import Weights


def generate(
    run: Annotated[str, typer.Argument(help="A run folder, or one of its checkpoints.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(help="Changes to the run's config, such as flow.steps=16.")
    ] = None,
    prompt: Annotated[
        list[str] | None, Option("--prompt", "-p", help="Text to go on from. May be repeated.")
    ] = None,
    prompts: Annotated[Path | None, Option(help="A text file with one prompt a line.")] = None,
    samples: Annotated[int, Option("--samples", "-n", min=1, help="Samples for each prompt.")] = 1,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to add to a prompt.")] = 200,
    temperature: Annotated[
        float, Option(min=0, help="How random the text is. 0 takes the likeliest token.")
    ] = 0.8,
    top_k: Annotated[
        int | None, Option(min=1, help="Draw from this many of the likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float, Option(min=0, max=1, help="Draw from the likeliest tokens, up to this probability.")
    ] = 1.0,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same samples.")] = 0,
    batch_size: Annotated[int, Option(min=1, help="How many samples to write at once.")] = 8,
    stream: Annotated[bool, Option("--stream", help="Print the text as it appears.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON Lines.")] = False,
    weights: Annotated[Weights, Option(help="Which weights to take.")] = Weights.newest,
) -> None:
    """Sample text from a run, and report token counts and throughput.

    Example: onward generate runs/gpt --prompt "ROMEO:" --stream
    """
    from onward.cli.samples import make_requests, print_samples, read_prompts
    from onward.yaml_jobs.saved_run import load_run

    texts = [*(prompt or []), *(read_prompts(prompts) if prompts else [])] or [""]
    requests = make_requests(
        texts,
        samples,
        seed,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
    )
    job, _ = load_run(run, weights.value, overrides or [])
    print_samples(job, requests, batch_size, live=stream, as_json=as_json)
