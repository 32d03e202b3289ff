# A sound system in mast-ci's own format. Try `mast-ci spec examples/spec`, then remove `max_steps`.
version: 1
task: Fix the reported bug and open a pull request
done_when: The test suite exits 0 and a pull request URL exists
max_steps: 40
progress: A checklist in the issue, ticked by the agent that finishes each item
on_unclear: The triager asks the reporter one question, and waits
on_failure: Retry a tool once. After a second failure, or two turns with no progress, stop and report
tools: [read_issue, search_code, edit_file, run_tests, open_pull_request]
agents:
  - name: triager
    role: Reproduces the bug
    instructions: Find the smallest input that shows the bug. Pass it on with the expected result.
    tools: [read_issue, search_code, run_tests]
    hands_off_to: [coder, user]
  - name: coder
    role: Edits the code
    instructions: Add a test that fails for the reported input, then make it pass. Change no other test.
    tools: [search_code, edit_file]
    hands_off_to: [reviewer]
  - name: reviewer
    role: Runs the tests and approves
    instructions: Run the whole suite. If it passes, open the pull request; if not, return the failures.
    tools: [run_tests, open_pull_request]
    verifies: [coder]
    hands_off_to: [coder]
