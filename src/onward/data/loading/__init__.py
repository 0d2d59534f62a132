"""From a step's indices or examples to its batches on the device."""
