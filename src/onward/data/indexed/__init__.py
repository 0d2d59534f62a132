"""The steps of data that has indices: by epochs, by a batch sampler, or from a mixture."""
