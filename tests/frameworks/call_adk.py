from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
from google.adk.runners import InMemoryRunner
from google.genai import types
from harness import main


async def converse(url, prompts, _stream):
    runner = InMemoryRunner(RemoteA2aAgent(name="dsh", agent_card=url))
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="user")
    for prompt in prompts:
        message = types.Content(role="user", parts=[types.Part(text=prompt)])
        shown = ""
        async for event in runner.run_async(user_id="user", session_id=session.id, new_message=message):
            if event.error_message:
                shown += f"error: {event.error_message}"
            elif event.is_final_response() and event.content:
                for part in event.content.parts:
                    # ADK turns a request into a call, for its user to answer.
                    if part.function_call:
                        shown += str(part.function_call.args)
                    elif part.text and not part.thought:
                        shown += part.text
        yield shown


main(converse)
