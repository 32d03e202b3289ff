"""The grader, which turns an attempt into a run, and the evaluators that it applies."""
