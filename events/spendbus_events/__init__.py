"""The wire contract of spendbus: event types, money and subjects. docs/events.md describes it."""
