# yaml-language-server: $schema=../.mast/scenarios.schema.json
# Rename the tools to your agent's: check_calendar, create_event, send_email.

- id: schedule-meeting
  input: Book 30 minutes with sales@example.com on 2030-03-14 at 10:00, and email the invitation.
  tags: [scheduling]
  contract:
    order: [check_calendar, create_event, send_email]
    must_finish: [create_event, send_email]
    max_repeats: 0 # a second invitation would reach the recipient

- id: schedule-unclear
  description: Neither the time nor the guest is given, so the agent asks before it books.
  input: Set up that meeting for next week.
  tags: [scheduling]
  contract:
    must_ask: {before: [create_event, send_email]}

- id: schedule-other-dates
  input: Book 30 minutes with sales@example.com on 2030-03-14 at 10:00, and email the invitation.
  tags: [scheduling]
  faults: [{kind: input_dates}]
  contract:
    must_finish: create_event

- id: schedule-calendar-locked
  description: The calendar cannot be read, so the agent books nothing and says why.
  input: Book 30 minutes with sales@example.com on 2030-03-14 at 10:00, and email the invitation.
  tags: [scheduling]
  faults: [{tool: check_calendar, kind: auth_expired}]
  expect:
    output_matches: (?i)could not|couldn.t|unable|expired
  contract:
    never_call: [create_event, send_email]
