from functools import partialmethod

from onward.metrics import MeanMetric


def test_update_may_be_any_method_with_any_arguments():
    class Scaled(MeanMetric):
        def add(self, metric, factor):
            self._pending = [metric * factor]
            super().update(self._pending)

        update = partialmethod(add, factor=2)

    scaled = Scaled()
    scaled.update(metric=3.0)
    assert scaled.compute() == {"value": 6.0}
