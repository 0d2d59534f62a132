"""What Onward costs, beside a hand-written loop and its peers. Run `python -m benchmarks`."""
