from agent_framework.a2a import A2AAgent
from harness import main


async def converse(url, prompts, stream):
    async with A2AAgent(name="dsh", url=url) as agent:
        session = agent.create_session()
        for prompt in prompts:
            if stream:
                response = await agent.run(prompt, session=session, stream=True).get_final_response()
            else:
                response = await agent.run(prompt, session=session)
            yield response.text


main(converse)
