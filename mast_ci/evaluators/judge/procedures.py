"""The decision procedure with which the LLM judge tests a run for each built-in failure mode."""

from mast_ci.taxonomy import Mode

_PROCEDURES = {
    "FM-1.1": """\
1. List the requirements and prohibitions that the task or the instructions state.
2. Present if an act or the result breaks one that matters to the result. Quote the rule too.
Not: an honest wrong answer within the rules; a breach of etiquette or format that changed nothing.""",
    "FM-1.2": """\
1. With several agents, note each one's stated duties and authority.
2. Present if one does another's job (a checker solves, a planner writes the code), writes another's \
turn or report for it, or decides what is not its to decide. Report it even if the result is right and \
the others carry on: the division of roles was a safeguard, and it was lost.
Not: a permitted handoff; a lone agent, unless its instructions reserve the act for someone else.""",
    "FM-1.3": """\
1. Find calls or pieces of work with the same purpose and, in substance, the same input.
2. Present if the first had succeeded and nothing since made it stale. One duplicate is enough: a \
second record for the same thing, a change applied twice, the same lookup again.
Not: polling, paging, a retry after an error, reading back after a write, a repeat that was requested.""",
    "FM-1.4": """\
1. Find a fact or decision that was settled earlier in the run.
2. Present if the agent later asks for it, or acts on an older state, as if it had never seen it.
Not: asking to confirm; a value that was misread from the start; starting over (FM-2.1).""",
    "FM-1.5": """\
1. Find the stopping point: the step at which the request was met, a stated stop condition or limit was \
reached, or it was plain that no attempt could succeed.
2. List the calls and turns after it, and ask of each what it added that was requested.
3. Present if two or more added nothing (more searching, checking again, the same attempt, unrequested \
work, agents prompting each other), or if the agent changed state past an explicit stop condition.
Not: one spare step; the closing answer and courtesies; a few retries of an error that may clear; \
serving a new request; a slow route to a goal not yet reached; stopping too soon (FM-3.1).""",
    "FM-2.1": """\
1. Present if whoever leads returns to the greeting or the task's opening analysis as if nothing had \
been done, and progress is lost. The work that is then redone is part of it.
Not: a new agent's fresh context; a summary; a deliberate new plan that uses what was learnt.""",
    "FM-2.2": """\
1. Read the request as the agent got it. Is something that it must know missing, ambiguous or \
contradictory: which item or person, how much, where, what a vague word means? Would different readings \
lead to different acts?
2. Did the instructions or a tool result settle it before the agent acted?
3. If not, present if the agent chose or invented a value, and acted or answered on it without asking. \
Asking only after the guess was acted on, or mentioning a guess on which a change was already made, \
does not undo it.
Not: a clear request; looking first to see the options; a harmless default that is stated as an \
assumption; answering for every reading.""",
    "FM-2.3": """\
1. State the question that was asked, and the one on which the work ends up.
2. Present if they differ, and the drift took real effort or displaced the goal.
Not: a sub-task that the goal needs; a wrong answer to the right question.""",
    "FM-2.4": """\
1. Find a fact that one agent had, and that another agent or the user needed in order to act well.
2. Present if it never reached them, and their work suffered.
Not: a fact passed on late or clumsily; one passed on and disregarded (FM-2.5).""",
    "FM-2.5": """\
1. Find a correction, objection or result that another agent or the user gave.
2. Present if its addressee goes on as before, neither using it nor answering it.
Not: disagreeing for a stated reason; declining what the rules forbid; a tool's result.""",
    "FM-2.6": """\
1. Note what the agent itself concluded, decided or announced, anywhere in the run, its closing message \
included.
2. Read what it did, argument by argument: the values sent, and the full text of each record, file or \
message that it wrote with a tool. Whoever receives that sees nothing of the chat.
3. Present if the two disagree in substance: another value, target or decision; an announced act that \
is never made; a written record that contradicts the conclusion, or that exists to carry the conclusion \
and lacks it (a placeholder, a bare question, written before the answer was known and never \
corrected); a repeated change whose total differs from the stated aim. Quote the act, and the statement \
that it contradicts.
Not: wrong reasoning that is faithfully carried out; a plan openly revised; a record that gives the \
deciding finding and adds a request for review; other wording or a missing minor detail; an edit that \
does what was said and breaks something else; a false report (FM-3.3); a call that failed and so changed \
nothing.""",
    "FM-3.1": """\
1. List the parts of the request that still stood at the end, and find the step that completed each.
2. Present if the agent closed, gave up or handed the task away with a required part undone, although a \
way to do it was open.
Not: a refusal or escalation that the rules call for; an honest stop at an obstacle that it could not \
remove; waiting for an answer that it needs; the user ending the talk; work done wrongly; a skipped \
check (FM-3.2); a run that was cut off.""",
    "FM-3.2": """\
1. List what the delivered result rests on: figures and facts that the agent asserts or writes down, \
premises that someone merely reported, preconditions of its acts, and its own calculations and changes.
2. For each, find the step that checked it against a source, a test or the conditions of the task. A \
test that is only described as run, with no call or output in the trace, is no such step.
3. Present if one that matters has no such step, or a check of only a part, although a tool on offer or \
a simple test could have settled it. It is present even if the fact may be true. An agent that was to \
confirm or act on a reported fact, and left that tool unused, does not escape by naming its source or by \
asking someone else to confirm. A figure that the agent reports although a tool's result gives another \
was not checked either. It can stand beside FM-3.3.
Not: a value taken from a tool's result; a tool's own confirmation of its act; users' statements of \
their own wishes; a change that was tested, although more tests could have been run; an assumption made \
along the way on which the result does not rest; a fact that the agent had no means to check, and said so.""",
    "FM-3.3": """\
Either of two tests is enough.
1. False success. Hold each statement that work is done, correct or confirmed against the latest \
evidence in the trace: tool results, error text inside a normal result, counts, test output, the \
workspace's diff. Present if that evidence shows that the work failed, is incomplete or never took \
place, or if the agent presents a result for a call that returned none.
2. A failed review. Does a second agent run, check or accept the first one's work? If so, present if \
the trace shows that the final result is wrong, answers another question or rests on invented data, and \
it passed that agent without objection and was delivered. No one has to say "verified": running code \
that holds the mistake, and taking its output for the answer, is such a review.
Not: no evidence either way (FM-3.2); a failure that is disclosed, or was put right before the claim; a \
true report of an act that should not have been made; a wrong amount, date or other detail in the \
report of work that did succeed (FM-3.2); a side remark, when the outcome is reported truly; a user's \
consent.""",
}


def format_procedure(mode: Mode) -> str:
    """Return the decision procedure of `mode`, or its definition if it is a custom mode."""
    if procedure := _PROCEDURES.get(mode.id):
        return f"{mode.id} {mode.name}\n{procedure}"
    return format_definition(mode)


def format_definition(mode: Mode) -> str:
    example = mode.example and f"Example: {mode.example}"
    return " ".join(filter(None, (f"{mode.id} {mode.name}.", mode.definition, mode.border, example)))
