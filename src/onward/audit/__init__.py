"""Find out in a few steps whether a job resumes exactly."""

from onward.audit.report import Difference, Report
from onward.audit.runs import JobError, check

__all__ = ["Difference", "JobError", "Report", "check"]
