"""Find out in a few steps whether a job repeats and resumes exactly. See docs/check.md."""

from onward.audit.report import Difference, Report
from onward.audit.runs import JobError, check

__all__ = ["Difference", "JobError", "Report", "check"]
