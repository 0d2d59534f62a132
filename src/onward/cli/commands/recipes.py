from onward.recipes import bundled, summary


def recipes() -> None:
    """List the bundled recipes."""
    found = bundled()
    width = max(map(len, found))
    for name, path in found.items():
        print(f"{name:{width}}  {summary(path)}")
    print("\nTrain one with `onward train NAME`, or start from it with `onward copy NAME FOLDER`.")
