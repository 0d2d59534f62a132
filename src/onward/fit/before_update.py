"""The hook `on_before_update`, as the step's review."""

from onward.callbacks.dispatch import Hooks
from onward.callbacks.inbox import Inbox
from onward.distributed import World
from onward.state.progress import Progress
from onward.step.review import Review, ReviewedUpdate
from onward.step.tally import Verdict


def review_by_callbacks(
    hooks: Hooks, inbox: Inbox, progress: Progress, world: World
) -> Review | None:
    """None if no callback has the hook, so that the step pays nothing for it."""

    def review(update: ReviewedUpdate) -> bool:
        if update.tally.verdict is not Verdict.APPLY:
            return True  # There is no update to ask about, and the verdict stands.
        progress.pending_update, inbox.skip_requested = update, False
        try:
            hooks.call("on_before_update", place=update.turn)
        finally:
            progress.pending_update = None
        return not world.any(inbox.skip_requested)

    return review if hooks.overridden["on_before_update"] else None
