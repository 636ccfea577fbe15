"""What an agent is told about saving its state, and how a later run is handed that state."""

TOOL = "task_update"
DESCRIPTION = (
    "Save the state of your task, so that a new agent with no memory of this conversation can continue it if you "
    "are stopped. Include the task itself, what is done, what you learned and what remains. Each call replaces the "
    "one before."
)
SCHEMA = {
    "type": "object",
    "properties": {"state": {"type": "string", "description": "Everything needed to continue the task."}},
    "required": ["state"],
}
SAVED = "Your state is saved."


def handover(state: str) -> str:
    """Goes after the first prompt of a resumed run."""
    return f"\n\nAn earlier run on this task was stopped. Continue from the state that it saved:\n\n{state}"
