from harness import main
from strands.agent.a2a_agent import A2AAgent


async def converse(url, prompts, _stream):
    agent = A2AAgent(endpoint=url)
    for prompt in prompts:
        # Strands ends each block of text with a line break, so a second block would show.
        yield str(await agent.invoke_async(prompt)).removesuffix("\n")


main(converse)
